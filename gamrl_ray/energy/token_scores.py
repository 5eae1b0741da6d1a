"""A look-ahead for a tilt that has no automaton, such as a reward: token scores, summed.

The sum u over a text predicts the tilt's rank, on a normal scale. On a grid, u is the state of a
counter, so the look-ahead of any automaton serves it too. Where the tilt comes from a model, that
model also reads a few prefixes, and corrects u there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, ndtri
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from gamrl_ray.energy.lookahead import lookahead_of
from gamrl_ray.features.automata import Automaton, no_gains
from gamrl_ray.models.pretrained.guided import Lookahead
from gamrl_ray.models.pretrained.markov import MarkovModel
from gamrl_ray.sequences.batch import Batch

# The counter has this many steps on each side of 0, which make this many standard deviations.
SIDE, REACH = 80, 4.0
STEP = REACH / SIDE
GRID = np.roll(np.arange(-SIDE, SIDE + 1), -SIDE)
FOLDS, RIDGES, LEVELS, KNOTS = 5, (0.01, 0.1, 0.3, 1.0, 3.0), 12, 200
# The commonest tokens have a score of their own, besides what their embedding gives.
OWN_TOKENS, OWN_WEIGHT = 256, 0.5
# Nats below the others, for what a requirement rules out.
RULED_OUT = 20.0
LogTilt = Callable[[Batch], Tensor]


@dataclass(frozen=True, eq=False)
class TokenScores:
    # `[token]`, in steps of the counter.
    scores: np.ndarray
    # Each phase starts at a position, where u becomes a + b·rank(prefix) + c·u, as `[phase, 3]`.
    starts: np.ndarray
    corrections: np.ndarray
    # `[2, knot]`: tilts, and their ranks.
    knots: np.ndarray
    # `[phase, state]`, given u at the end: E[log tilt], and log E[tilt].
    mean_logs: np.ndarray
    log_means: np.ndarray

    def lookahead(
        self,
        markov: MarkovModel,
        length: int,
        log_tilt: LogTilt,
        strength: float | None,
        device: torch.device,
    ) -> Lookahead:
        """With a `strength` of 1 it maximises E log tilt - KL(π‖r), and with none it covers p."""
        levels, classes = np.unique(self.scores, return_inverse=True)
        moves = (GRID[:, None] + levels).clip(-SIDE, SIDE) % len(GRID)
        first, *later = (
            lookahead_of(Automaton(classes, moves, no_gains(moves), finals), markov, length, device)
            for finals in (self.log_means if strength is None else strength * self.mean_logs)
        )
        for start, phase in zip(self.starts[1:], later, strict=True):
            first.log_values[start:], first.endings[start:] = (
                phase.log_values[start:],
                phase.endings[start:],
            )

        def reread(prefixes: Batch, states: Tensor) -> Tensor:
            if prefixes.width not in self.starts:
                return states
            offset, by_rank, by_sum = self.corrections[self.starts.searchsorted(prefixes.width)]
            ranks = _ranks(log_tilt(prefixes), self.knots) if by_rank else 0.0
            corrected = (offset + by_rank * ranks) / STEP + by_sum * GRID[states.cpu().numpy()]
            return states.new_tensor(corrected.round().clip(-SIDE, SIDE).astype(int) % len(GRID))

        return replace(first, reread=reread)


def _ranks(log_tilts: Tensor, knots: np.ndarray) -> np.ndarray:
    return np.interp(log_tilts.cpu().numpy(), *knots)


@dataclass(frozen=True)
class Fit:
    scores: TokenScores
    # For each sample, E[log tilt] as the look-ahead would have it at the end.
    predictions: np.ndarray


def fit_token_scores(
    batches: Sequence[Batch], log_tilt: LogTilt, embeddings: Tensor, starts: Sequence[int]
) -> Fit | None:
    """The first batch is the prior's. With `starts`, the tilt is also taken of those prefixes.

    None if the tilt is the same for all.
    """
    found, reads_prefixes = torch.cat([log_tilt(each) for each in batches]).cpu(), bool(starts)
    if len(found.unique()) < 2:
        return None
    tilts = found.clamp(min=float(found[found.isfinite()].min()) - RULED_OUT).numpy()
    values, counts = np.unique(tilts, return_counts=True)
    knots = np.stack([values, ndtri((counts.cumsum() - counts / 2) / len(tilts))])
    knots = knots[:, np.unique(np.linspace(0, len(values) - 1, KNOTS).round().astype(int))]
    knots[1] /= np.interp(tilts, *knots).std()
    ranks = np.interp(tilts, *knots)

    tokens = Batch.concat([Batch(each.packed) for each in batches]).tokens.cpu()
    starts, reads = starts or [0], [np.zeros(len(tokens))]
    if reads_prefixes:
        reads = [
            np.concatenate([_ranks(log_tilt(x.padded_to(start)), knots) for x in batches])
            for start in starts
        ]
    reads = [read * (read.std() > 1e-3) for read in reads]
    scores, held_out = _ridge(tokens, starts, [*reads, ranks], embeddings.float().cpu())
    sums = np.hstack([np.zeros((len(tokens), 1)), held_out.cumsum(1)])
    corrections, mean_logs, log_means, shift = [], [], [], np.zeros(len(tokens))
    for start, read in zip(starts, reads, strict=True):
        place = min(start, tokens.shape[1])
        before, after = sums[:, place] + shift, sums[:, -1] - sums[:, place]
        columns = np.column_stack([np.ones(len(tokens)), read, before])
        corrections.append(np.linalg.lstsq(columns, ranks - after, rcond=1e-6)[0])
        shift = columns @ corrections[-1] - sums[:, place]
        mean_log, log_mean = _calibrated(sums[:, -1] + shift, tilts)
        mean_logs.append(mean_log)
        log_means.append(log_mean)
    states = ((sums[:, -1] + shift) / STEP).round().clip(-SIDE, SIDE).astype(int)
    steps = (scores / STEP).round().clip(-SIDE, SIDE).astype(np.int64)
    tables = map(np.array, (starts, corrections, knots, mean_logs, log_means))
    return Fit(TokenScores(steps, *tables), mean_logs[-1][states])


def _ridge(
    tokens: Tensor, starts: Sequence[int], ranks: list[np.ndarray], embeddings: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's score, and `[sample, position]` scores from fits that left the sample out.

    The `ranks` are those at each start and at the end. Each stretch between two is an observation
    of its own, which has fewer tokens to share the credit than the whole text has.
    """
    mask, ids = tokens >= 0, tokens.clamp(min=0)
    counts = torch.bincount(tokens[mask], minlength=len(embeddings)).float()
    common = counts.argsort(descending=True, stable=True)[:OWN_TOKENS]
    # A last column of ones lets the length count.
    table = torch.zeros(len(embeddings), embeddings.shape[1] + len(common) + 1)
    table[:, : embeddings.shape[1]] = normalize(embeddings - counts @ embeddings / counts.sum())
    table[common, embeddings.shape[1] + torch.arange(len(common))], table[:, -1] = (
        OWN_WEIGHT,
        OWN_WEIGHT,
    )
    places, stretches = torch.arange(tokens.shape[1]), []
    for (start, end), (before, after) in zip(
        pairwise([*starts, tokens.shape[1]]), pairwise(ranks), strict=True
    ):
        within = (mask & (places >= start) & (places < end)).float()
        bag = embedding_bag(ids, table, mode="sum", per_sample_weights=within)
        both, known = (
            torch.column_stack([bag.double(), torch.tensor(after)]),
            torch.tensor(before - before.mean()),
        )
        both -= both.mean(0)
        # What the rank before the stretch explains is taken out.
        stretches.append(both.addr_(known, known @ both, alpha=-1 / (float(known @ known) + 1e-9)))
    bags, changes = (both := torch.cat(stretches))[:, :-1], both[:, -1]
    gram, moment, unit = bags.T @ bags, bags.T @ changes, bags.square().sum(1).mean()
    # Neighbours share a prompt, and so stay in one fold.
    fold = (torch.arange(len(tokens)) // 8 % FOLDS).repeat(len(starts))
    parts = [(bags[fold == each], changes[fold == each]) for each in range(FOLDS)]
    others = [(gram - x.T @ x, moment - x.T @ y) for x, y in parts]

    def solved(gram: Tensor, moment: Tensor, ridge: float) -> Tensor:
        factor = torch.linalg.cholesky(gram + (ridge * unit + 1e-9) * torch.eye(len(gram)))
        return torch.cholesky_solve(moment[:, None], factor)[:, 0]

    fits = {ridge: torch.stack([solved(*each, ridge) for each in others]) for ridge in RIDGES}
    ridge = min(fits, key=lambda x: float(((bags * fits[x][fold]).sum(1) - changes).square().sum()))
    by_fold = fits[ridge].float() @ table.T
    return (table @ solved(gram, moment, ridge).float()).numpy(), (
        by_fold[fold[: len(ids), None], ids] * mask
    ).numpy()


def _calibrated(sums: np.ndarray, tilts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """E[log tilt] and log E[tilt] on the grid, from a logistic curve for each level of the tilt."""
    cuts = np.unique(np.quantile(tilts, np.arange(LEVELS) / LEVELS, method="lower"))
    cuts = cuts[cuts < tilts.max()]
    above, centre = tilts > cuts[:, None], sums.mean()

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        (offsets, slopes), own = flat.reshape(2, -1, 1), sums - centre
        logits = offsets + slopes * own
        errors = expit(logits) - above
        # A slight ridge keeps a curve finite where u alone decides the level.
        value = (np.logaddexp(0, logits) - above * logits).sum() + 0.05 * (slopes**2).sum()
        return value, np.concatenate([errors.sum(1), (errors * own).sum(1) + 0.1 * slopes[:, 0]])

    offsets, slopes = minimize(
        loss, np.zeros(2 * len(cuts)), jac=True, method="L-BFGS-B"
    ).x.reshape(2, -1, 1)
    logits = offsets + slopes * (GRID * STEP - centre)
    levels = [tilts[above.sum(0) == each] for each in range(len(cuts) + 1)]
    means = np.array([each.mean() for each in levels])
    logs = np.array([logsumexp(each) - np.log(len(each)) for each in levels])
    # Each level adds its step up from the one below, times the chance of reaching it.
    log_steps = logs[1:] + np.log1p(-np.exp(logs[:-1] - logs[1:]).clip(max=1 - 1e-12))
    log_mean = np.logaddexp(logs[0], logsumexp(log_steps[:, None] - np.logaddexp(0, -logits), 0))
    return means[0] + np.diff(means) @ expit(logits), log_mean
