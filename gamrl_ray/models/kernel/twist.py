"""A twist's step within the kernel's walk. It equals `TwistStepper` with a `DenseHead`."""

import math
from typing import NamedTuple

import numpy as np

from gamrl_ray.models.kernel.cell import Array, as_array, by_fours, empty, multiply
from gamrl_ray.models.kernel.lanes import WIDTH, greater, inner, load, spread, store
from gamrl_ray.models.twists.heads import DenseHead
from gamrl_ray.models.twists.memory import BUCKETS, UNITS
from gamrl_ray.models.twists.table import TwistTable


def nothing(axes: int, kind: type = np.float32) -> Array:
    """Stands for a part that is absent, since numba compiles for one set of types."""
    return np.zeros((0,) * axes, kind)


class Twist(NamedTuple):
    # As in `TwistTable`.
    classes: Array = nothing(1, np.int64)
    moves: Array = nothing(2, np.int64)
    increments: Array = nothing(3)
    # As in `DenseHead`.
    hidden: Array = nothing(3)
    by_position: Array = nothing(2)
    by_state: Array = nothing(2)
    output: Array = nothing(3)
    # As in `Memory`, if the head has one, with the distance at which each order's n-gram begins.
    table: Array = nothing(2)
    by_distance: Array = nothing(1, np.int64)
    by_order: Array = nothing(1, np.int64)
    reach: Array = nothing(1, np.int64)


class Activations(NamedTuple):
    """Of one step of one block."""

    # `[row, lane]`: the head's input, and its two layers.
    features: Array
    hidden: Array
    learned: Array
    # By lane: the automaton's state, the latest ids, and the memory's rows that they look up.
    states: Array
    windows: Array
    rows: Array


NO_TWIST = Twist()


def twist_of(table: TwistTable, head: DenseHead) -> Twist:
    classes, moves, increments = map(as_array, (table.classes, table.moves, table.increments))
    hidden, output = (by_fours(as_array(x)) for x in (head.hidden.weight, head.output))
    biases = as_array(head.by_position) + as_array(head.hidden.bias), as_array(head.by_state)
    twist = Twist(classes, moves, increments, hidden, *biases, output)
    if (memory := head.memory) is None:
        return twist
    own = {name: as_array(getattr(memory, name)) for name in ("table", "by_distance", "by_order")}
    return twist._replace(**own, reach=np.arange(memory.width)[memory.order_ends].copy())


def activations_for(twist: Twist) -> Activations:
    sizes = twist.hidden.shape[1], 4 * len(twist.hidden), 4 * len(twist.output)
    shapes = (WIDTH,), (WIDTH, len(twist.by_distance)), (WIDTH, len(twist.reach))
    return Activations(*map(empty, sizes), *(np.zeros(shape, np.int64) for shape in shapes))


@inner
def _remember(twist: Twist, own: Activations, step: int, ids: Array) -> None:
    """Into the last rows of the features: the latest n-grams' sums, and the greatest sums."""
    first, sums = len(own.features) - UNITS, own.hidden[0]
    for lane in range(WIDTH):
        window = own.windows[lane]
        for distance in range(len(window) - 1, 0, -1):
            window[distance] = window[distance - 1] if step else 0
        window[0], hashed, distance = ids[lane], 0, 0
        store(sums, 0, 0)
        for order in range(len(twist.reach)):
            while distance <= twist.reach[order]:
                hashed += window[distance] * twist.by_distance[distance]
                distance += 1
            own.rows[lane, order] = row = (hashed + twist.by_order[order]) % BUCKETS
            for unit in range(UNITS):
                sums[unit] += twist.table[row, unit]
        for unit in range(UNITS):
            is_kept = step and unit >= UNITS // 2 and own.features[first + unit, lane] > sums[unit]
            if not is_kept:
                own.features[first + unit, lane] = sums[unit]


@inner
def add_twist(
    twist: Twist, own: Activations, step: int, ids: Array, state: Array, logits: Array
) -> None:
    """Adds log ψ to the prior's logits. `state` is that of the prior's last layer."""
    features, hidden, learned, states = own.features, own.hidden, own.learned, own.states
    units, squares = len(features) - UNITS * (len(twist.table) > 0), spread(0)
    for unit in range(units):
        squares = squares + load(state, units + unit) * load(state, units + unit)
    store(learned, 0, squares)
    for lane in range(WIDTH):
        learned[0, lane] = math.sqrt(units / max(learned[0, lane], 1e-24))
        states[lane] = twist.moves[states[lane] if step else 0, twist.classes[ids[lane]]]
    for unit in range(units):
        store(features, unit, load(state, units + unit) * load(learned, 0))
    if len(twist.table):
        _remember(twist, own, step, ids)
    multiply(twist.hidden, features, 0, hidden)
    for unit in range(len(hidden)):
        if len(twist.moves) > 1:
            for lane in range(WIDTH):
                hidden[unit, lane] += twist.by_state[states[lane], unit]
        bias = twist.by_position[step, unit] + twist.by_state[0, unit] * (len(twist.moves) == 1)
        store(hidden, unit, greater(load(hidden, unit) + bias, 0))
    multiply(twist.output, hidden, 0, learned)
    for each in range(len(twist.classes)):
        for lane in range(WIDTH):
            logits[each, lane] += twist.increments[step, states[lane], twist.classes[each]]
        store(logits, each, load(logits, each) + load(learned, each))
