"""A twist's step within the kernel's walk. It equals `TwistStepper` with a `DenseHead`."""

import math
from typing import NamedTuple

import numpy as np
from torch.nn.functional import pad

from gamrl_ray.models.kernel.cell import Array, as_array, by_fours, multiply, zeros
from gamrl_ray.models.kernel.lanes import WIDTH, entry, greater, inner, load, spread, store
from gamrl_ray.models.twists.heads import DenseHead
from gamrl_ray.models.twists.memory import BUCKETS, UNITS
from gamrl_ray.models.twists.table import TwistTable


def _nothing(axes: int, kind: type = np.float32) -> Array:
    return np.zeros((0,) * axes, kind)


class Twist(NamedTuple):
    # As in `TwistTable`.
    classes: Array = _nothing(1, np.int64)
    moves: Array = _nothing(2, np.int64)
    increments: Array = _nothing(3)
    # As in `DenseHead`.
    hidden: Array = _nothing(3)
    by_position: Array = _nothing(2)
    by_state: Array = _nothing(2)
    output: Array = _nothing(3)
    # As in `Memory`, if the head has one, with the distance at which each order's n-gram begins.
    table: Array = _nothing(2)
    by_distance: Array = _nothing(1, np.int64)
    by_order: Array = _nothing(1, np.int64)
    reach: Array = _nothing(1, np.int64)


NO_TWIST = Twist()


def twist_of(table: TwistTable, head: DenseHead) -> Twist:
    fixed = map(as_array, (table.classes, table.moves, table.increments))
    biases = map(as_array, (head.by_position + head.hidden.bias, head.by_state))
    twist = Twist(*fixed, by_fours(head.hidden.weight), *biases, by_fours(head.output))
    if (memory := head.memory) is None:
        return twist
    own = {name: as_array(getattr(memory, name)) for name in ("by_distance", "by_order")}
    # A spare row lets the last one be loaded into lanes that are wider than it.
    own["table"] = as_array(pad(memory.table, (0, 0, 0, 1)))
    return twist._replace(**own, reach=np.arange(memory.width)[memory.order_ends].copy())


def twist_buffers(twist: Twist) -> tuple[Array, Array, Array, Array]:
    """The features, the head's two layers, and each lane's automaton state and latest ids."""
    sizes = twist.hidden.shape[1], 4 * len(twist.hidden), 4 * len(twist.output)
    features, hidden, learned = map(zeros, sizes)
    return features, hidden, learned, np.zeros((WIDTH, 1 + len(twist.by_distance)), np.int64)


@inner
def _remember(twist: Twist, step: int, ids: Array, places: Array, features: Array) -> None:
    """Into the last rows of the features: the latest n-grams' sums, and the greatest sums."""
    first, half = len(features) - UNITS, UNITS // 2
    for lane in range(WIDTH):
        for distance in range(len(twist.by_distance), 1, -1):
            places[lane, distance] = places[lane, distance - 1] if step else 0
        places[lane, 1] = ids[lane]
        hashed, distance, sums = 0, 0, spread(0)
        for order in range(len(twist.reach)):
            while distance <= twist.reach[order]:
                hashed += places[lane, 1 + distance] * twist.by_distance[distance]
                distance += 1
            # Here the lanes hold one row's units, and whatever follows them in the table.
            sums = sums + load(twist.table[(hashed + twist.by_order[order]) % BUCKETS], 0)
        for unit in range(UNITS):
            value, before = entry(sums, unit), features[first + unit, lane]
            features[first + unit, lane] = max(value, before) if step and unit >= half else value


@inner
def add_twist(
    twist: Twist,
    buffers: tuple[Array, Array, Array, Array],
    step: int,
    ids: Array,
    state: Array,
    logits: Array,
) -> None:
    """Adds log ψ to the prior's logits. `state` is that of the prior's last layer."""
    features, hidden, learned, places = buffers
    units, squares = len(features) - UNITS * (len(twist.table) > 0), spread(0)
    for unit in range(units):
        squares = squares + load(state, units + unit) * load(state, units + unit)
    store(learned, 0, squares)
    for lane in range(WIDTH):
        learned[0, lane] = math.sqrt(units / max(learned[0, lane], 1e-24))
        places[lane, 0] = twist.moves[places[lane, 0] if step else 0, twist.classes[ids[lane]]]
    for unit in range(units):
        store(features, unit, load(state, units + unit) * load(learned, 0))
    if len(twist.table):
        _remember(twist, step, ids, places, features)
    multiply(twist.hidden, features, 0, hidden)
    for unit in range(len(hidden)):
        if len(twist.moves) > 1:
            for lane in range(WIDTH):
                hidden[unit, lane] += twist.by_state[places[lane, 0], unit]
        bias = twist.by_position[step, unit] + twist.by_state[0, unit] * (len(twist.moves) == 1)
        store(hidden, unit, greater(load(hidden, unit) + bias, 0))
    multiply(twist.output, hidden, 0, learned)
    for each in range(len(twist.classes)):
        for lane in range(WIDTH):
            logits[each, lane] += twist.increments[step, places[lane, 0], twist.classes[each]]
        store(logits, each, load(logits, each) + load(learned, each))
