"""The weight still to come from an automaton's states, under a Markov model of the prior.

    V_T(s, z) = exp final(s)        V_t(s, z) = Σ_token m(token | z) · gain · V_t+1(δ(s, token), z′)

z is the last token's class. V is 0 only where no continuation is accepted, so the mask is exact.
"""

import numpy as np
import torch
from scipy.sparse import csr_array

from gamrl_ray.features.automata import Automaton
from gamrl_ray.models.pretrained.guided import Lookahead
from gamrl_ray.models.pretrained.markov import MarkovModel
from gamrl_ray.sequences.batch import END

# A large automaton tells fewer last classes apart, to stay within this many values.
MOST_VALUES = 4_000_000
# Past this many pairs of a state and a cell, the Markov model's state is dropped altogether.
MOST_EDGES = 10_000_000
# float64 ends a little below this. A state that is less likely still is only kept possible.
LOWEST = -600.0


def lookahead_of(
    automaton: Automaton, markov: MarkovModel, length: int, device: torch.device
) -> Lookahead:
    states, width = automaton.moves.shape
    if states * len(np.unique(markov.classes * width + automaton.classes)) > MOST_EDGES:
        markov = markov.without_state
    keys, cells = np.unique(markov.classes * width + automaton.classes, return_inverse=True)
    markov_classes, own_classes = np.divmod(keys, width)
    columns, chances = _last_classes(markov, max(MOST_VALUES // (states * length), 1))

    # From V as `[state, column]` to its mean over each class's tokens, as `[state, class]`.
    shares = np.bincount(cells, markov.tokens) / markov.masses[markov_classes]
    weights = np.tile(shares, (states, 1))
    if automaton.has_gains:
        weights *= np.exp(automaton.gains[:, own_classes].clip(LOWEST, -LOWEST / 2))
    places = automaton.moves.astype(np.int32).take(own_classes, 1) * len(chances)
    places += columns[markov_classes].astype(np.int32)
    firsts = np.searchsorted(markov_classes, np.arange(len(columns)))
    starts = np.append((np.arange(states)[:, None] * len(keys) + firsts).ravel(), weights.size)
    shape = states * len(columns), states * len(chances)
    averaging = csr_array((weights.ravel(), places.ravel(), starts.astype(np.int32)), shape)
    averaging.sum_duplicates()

    endings = automaton.by_length(np.arange(length + 1.0))[:, None] + automaton.finals
    endings = torch.tensor(endings - np.nan_to_num(endings.max(), neginf=0))
    needed = torch.tensor(automaton.steps_to_accept())
    log_values = torch.empty(length, states, len(chances))
    log_values[-1] = endings[-1, :, None]
    for position in range(length - 1, 0, -1):
        top = max(float(log_values[position].max()), float(endings[position].max()), 10 * LOWEST)
        onward = (log_values[position].double() - top).exp().numpy().ravel()
        by_class = torch.from_numpy(averaging @ onward).view(states, -1)
        by_class[:, END] = (endings[position] - top).exp()
        # Scaled state by state, the product fits float32, which is twice as quick.
        scales = by_class.amax(1, keepdim=True).clamp_(min=1e-300)
        scaled = torch.threshold_(by_class.div_(scales).float(), 1e-20, 0.0)
        found = ((scaled @ chances.T).log_() + scales.log().float()).clamp_(min=LOWEST) + top
        log_values[position - 1] = found.masked_fill_(
            needed[:, None] > length - position, -torch.inf
        )

    def placed(array: np.ndarray, kind: torch.dtype = torch.long) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=kind, device=device)

    return Lookahead(
        placed(automaton.classes),
        placed(cells),
        placed(own_classes),
        placed(columns[markov_classes]),
        placed(markov_classes == END, torch.bool),
        placed(automaton.moves, torch.int32),
        placed(automaton.gains, torch.float32) if automaton.has_gains else None,
        log_values.to(device),
        endings.float().to(device),
        bool(needed[0] <= length),
        placed(np.bincount(automaton.classes, markov.tokens, width).clip(min=1e-30), torch.float32),
    )


def _last_classes(markov: MarkovModel, most: int) -> tuple[np.ndarray, torch.Tensor]:
    """Each class's column, which the rarer ones share, and m as `[column, class]`."""
    order = np.argsort(-markov.masses, kind="stable")
    kept = min(most, len(order)) - 1
    rest, shares = order[kept:], markov.masses[order[kept:]].astype(np.float32)
    shared = (shares[:, None] * markov.moves[rest]).sum(0) / shares.sum()
    return np.argsort(order).clip(max=kept), torch.tensor(
        np.vstack([markov.moves[order[:kept]], shared])
    )
