"""Figures of a policy for a reward, beside those of best-of-n, rejection and the optimum."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, stdev

import torch
from scipy.special import comb
from torch import Tensor

from gamrl_ray.energy.target import Target
from gamrl_ray.inference.pool import Pool, effective_size
from gamrl_ray.inference.quasi_rejection import MOST_DISTANCE
from gamrl_ray.results.records import FRONTIER, Point, example_table
from gamrl_ray.storage import Json

BEST_OF, FOLDS = (4, 8), 8
# The frontier is tried at these multiples of β, and kept where a prompt has this mean ESS.
FRONTIER_FACTORS, FRONTIER_ESS = (100, 30, 10, 6, 4, 3, 2, 1.4, 1, 0.5, 0.25), 4.0
# How many nats of KL a nat by which the mean tilt misses p's counts for.
MISS_WEIGHT = 5.0


def judged(target: Target, validation: Pool, starts_as_proposal: bool, log_policy: Tensor) -> Point:
    """For a policy that leans past p: its penalised reward, or else how well it keeps the moments.

    These are importance-sampling estimates, so they hold only near the sample's proposal.
    """
    allowed = validation.log_energy.isfinite()
    pool, log_policy = validation[allowed], log_policy[allowed]
    shares = (log_policy - pool.log_proposal).softmax(0)
    if target.reward:
        assert target.log_z_by_context is not None
        distance = float(shares @ (log_policy - pool.log_energy))
        point = {
            "penalised_reward": target.kl_coef * (float(target.log_z_by_context.mean()) - distance)
        }
    else:
        tilts = pool.log_energy - target.prior.log_prob(pool.batch)
        point, distance = (
            {},
            pool.kl(log_policy) + MISS_WEIGHT * abs(float((shares - pool.weights) @ tilts)),
        )
    return point | {"distance": distance} if starts_as_proposal else point


def with_errors(figures: Callable[[Callable[[int], Tensor]], Point]) -> Point:
    """By the jackknife. `figures` is given a function that picks the rows to use of so many."""
    whole = figures(torch.arange)
    parts = [
        figures(lambda n, fold=fold: (torch.arange(n) % FOLDS != fold).nonzero()[:, 0])  # type: ignore[misc]
        for fold in range(FOLDS)
    ]
    spreads = torch.tensor([list(each.values()) for each in parts]).std(0, correction=0).tolist()
    return whole | {
        f"{name}_error": x * math.sqrt(FOLDS - 1) for name, x in zip(whole, spreads, strict=True)
    }


def _part(pool: Pool, rows: Tensor) -> Pool:
    return replace(
        pool[rows.to(pool.batch.device)], draws=round(pool.draws * len(rows) / len(pool))
    )


def best_of(rewards: Tensor, n: int) -> float:
    """The mean of the best reward in each choice of n of these, which is unbiased."""
    chances = comb(range(len(rewards)), n - 1) / comb(len(rewards), n)
    return float(rewards.sort().values.cpu().numpy() @ chances)


def reward_figures(target: Target, own: Pool, cover: Pool, of_prior: Pool | None) -> Point:
    """Under one prompt. `of_prior` has plain samples of the prior, if the reference is those."""
    rewards, covered = target.rewards(own.batch), target.rewards(cover.batch)
    tilts = cover.log_energy - target.prior.log_prob(cover.batch)
    plain = target.rewards(of_prior.batch) if of_prior else None

    def figures(rows: Callable[[int], Tensor]) -> Point:
        kept, drawn = rows(len(cover)), rows(len(own))
        pool, log_weights = _part(cover, kept), own.log_weights[drawn]
        # Of the samples that meet the requirements, since any other makes this KL infinite.
        objective = float(log_weights[log_weights.isfinite()].mean())
        found = {
            "reward": float(rewards[drawn].mean()),
            "penalised_reward": target.kl_coef * objective,
            "kl_reverse": max(pool.log_z - objective, 0.0),
            "reward_target": float(pool.expect(covered[kept])),
            "kl_target_from_prior": max(float(pool.expect(tilts[kept])) - pool.log_z, 0.0),
        }
        if plain is not None:
            own_rewards = plain[rows(len(plain))]
            found |= {f"reward_best_of_{n}": best_of(own_rewards, n) for n in BEST_OF}
            found["reward_prior"] = float(own_rewards.mean())
        return found

    return with_errors(figures)


def draws_a_sample(cover: Pool, log_proposal: Tensor) -> float:
    """That quasi-rejection takes to come within its promised total variation of p."""
    ratios = cover.log_energy - cover.log_z - log_proposal
    thresholds = torch.linspace(-3, 15, 721, device=ratios.device).double()[:, None]
    kept = cover.weights * (thresholds - ratios.nan_to_num(0, neginf=0)).clamp(max=0).exp()
    distances = (cover.weights - kept / kept.sum(1, keepdim=True)).clamp(min=0).sum(1)
    draws = thresholds[:, 0].exp() / kept.sum(1)
    return max(float(draws.where(distances <= MOST_DISTANCE, draws[-1]).min()), 1.0)


def correction_figures(
    target: Target, cover: Pool, log_proposal: Tensor, seconds_a_draw: float
) -> Point:
    """The cost of one corrected sample, and that of rejection from the prior."""
    log_prior, lengths = target.prior.log_prob(cover.batch), cover.batch.lengths.double()

    def figures(rows: Callable[[int], Tensor]) -> Point:
        pool = _part(cover, kept := rows(len(cover)))
        draws = draws_a_sample(pool, log_proposal[kept])
        return {
            "corrected_draws": draws,
            "corrected_tokens": draws * float(lengths.mean()),
            "corrected_seconds": draws * seconds_a_draw,
            "rejection_draws": draws_a_sample(pool, log_prior[kept]),
        }

    return with_errors(figures)


def frontier(target: Target, covers: list[Pool]) -> Json:
    """The optimum at other β, by weighing the same samples again. Each cover is one prompt's."""
    found: dict[float, list[tuple[float, float, float]]] = {
        x * target.kl_coef: [] for x in FRONTIER_FACTORS
    }
    for cover in covers:
        rewards, log_prior = target.rewards(cover.batch), target.prior.log_prob(cover.batch)
        for beta, by_prompt in found.items():
            pool = replace(
                cover, log_energy=cover.log_energy + rewards * (1 / beta - 1 / target.kl_coef)
            )
            figures = float(pool.expect(rewards)), max(pool.kl(log_prior), 0.0)
            by_prompt.append((*figures, effective_size(pool.log_weights)))
    rows = []
    for beta, by_prompt in found.items():
        means, kls, sizes = zip(*by_prompt, strict=True)
        error = stdev(means) / math.sqrt(len(covers)) if len(covers) > 1 else None
        if fmean(sizes) >= FRONTIER_ESS:
            rows.append([beta, fmean(kls), fmean(means), error, fmean(sizes)])
    columns = ["β", "KL(p‖r)", "reward", "its error over prompts", "ESS a prompt"]
    return example_table(FRONTIER, columns, rows, is_shareable=True)
