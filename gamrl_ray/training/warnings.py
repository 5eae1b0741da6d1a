"""What a user should hear of how training went."""

from gamrl_ray.results.records import Point
from gamrl_ray.training.training import Training

NOTICEABLE_KL = 0.02


def training_warnings(training: Training, metrics: Point, is_off: bool, budget: str) -> list[str]:
    """`is_off` says that the policy misses a goal, and `budget` is the flag for more training."""
    progress = training.state.progress
    if not progress.updates and not progress.converged:
        return ["no sample had any weight, so the policy was never updated"]
    if progress.annealing:
        return ["training ended on an easier energy: raise --max-updates"]
    warnings, schedule = [], training.schedule
    # A rate that falls linearly always runs to the cap, which is only news if the policy is off.
    if progress.energy_evaluations >= schedule.max_evaluations:
        warnings += ["the budget of calls ended the run: raise --max-calls"] * is_off
    elif not progress.converged and (is_off or not schedule.linear_decay):
        warnings.append(f"the cap of {schedule.max_updates} updates ended the run: raise {budget}")
    advice = "try a lower --lr or a higher --batch-size"
    if metrics.get("best_step") == 0 and not training.problem.starts_from_automata:
        warnings.append(
            f"training only led further from p than the prior is, so π is its start: {advice}"
        )
    elif not training.problem.judge and metrics.get("kl", 0) > metrics["kl_prior"] + NOTICEABLE_KL:
        warnings.append(f"by KL, the policy is further from p than the prior is: {advice}")
    return warnings
