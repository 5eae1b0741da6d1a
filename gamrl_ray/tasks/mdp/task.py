"""The average-reward task."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from gamrl_ray.errors import require
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.options import option
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.results.records import Replicate, example_table
from gamrl_ray.seeding import derive_seed
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.tasks.base import Outcome, Report, Task
from gamrl_ray.tasks.mdp.algorithms import ALGORITHMS, ExactGradient
from gamrl_ray.tasks.mdp.analysis import Analysis, optimal_gain
from gamrl_ray.tasks.mdp.model import Mdp, access_control, random_mdp, read_mdp, river_swim

REPORTS = 25
# Keeps every action's chance above e⁻²⁴, and so the chain's linear systems well conditioned.
LARGEST_LOGIT = 12.0


@dataclass(frozen=True)
class MdpTask(Task):
    """The average reward of a softmax policy in a finite MDP. A size is a number of updates."""

    name = "mdp"
    size_name = "updates"
    ALGORITHMS = ALGORITHMS
    algorithm_class = ExactGradient
    uses_gpu = False

    mdp: str = option(
        "access-control", "access-control, river-swim, random or a JSON file", positional=True
    )
    states: int = option(20, "of the random MDP", least=1)
    actions: int = option(4, "of the random MDP", least=1)
    mdp_seed: int = option(0, "of the random MDP", least=0)

    @cached_property
    def model(self) -> Mdp:
        built_in = {
            "access-control": access_control,
            "river-swim": river_swim,
            "random": lambda: random_mdp(self.states, self.actions, self.mdp_seed),
        }
        if self.mdp in built_in:
            return built_in[self.mdp]()
        require(
            Path(self.mdp).expanduser().exists(),
            f"{self.mdp} is no file, nor one of {', '.join(built_in)}",
        )
        return read_mdp(self.mdp)

    def identity(self) -> Json:
        tables = (self.model.transitions, self.model.rewards)
        return {"file": digest([[f"{x:.10g}" for x in table.ravel()] for table in tables])}

    def default_sizes(self) -> tuple[int, ...]:
        return (5000,)

    def default_algorithms(self) -> tuple[str, ...]:
        return tuple(ALGORITHMS)

    def layout(self) -> Layout:
        gain = Quantity("gain", "gain")
        return Layout(
            objective=gain,
            minimise=False,
            size_label="updates",
            ratios=[],
            panels=[Panel("gain", "Gain", "gain", {"optimum": "optimal_gain"})],
            league=[
                gain,
                Quantity("short of the optimum", "gap"),
                Quantity("seconds", "train_seconds"),
            ],
            baseline="exact_gradient",
            curves=[Quantity("entropy", "entropy_policy")],
            notes=["The gain is the exact average reward a step of the trained policy."],
            compared=1,
        )

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        return Bundle({"kind": "mdp", "optimal_gain": optimal_gain(self.model)})

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: ExactGradient,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        mdp, updates, started = self.model, replicate.size, time.perf_counter()
        gradient = algorithm.estimator(
            mdp, np.random.default_rng(derive_seed(replicate.seed, "training"))
        )
        logits = torch.zeros(mdp.rewards.shape, dtype=torch.float64, requires_grad=True)
        optimiser, scale = (
            Optimiser([logits], algorithm.lr, clip=math.inf),
            np.ptp(mdp.rewards) or 1.0,
        )
        policy = logits.detach().softmax(1).numpy()
        for done in range(1, updates + 1):
            optimiser.step(-(logits * torch.from_numpy(gradient(policy) / scale)).sum())
            optimiser.check_finite()
            policy = logits.detach().clamp_(-LARGEST_LOGIT, LARGEST_LOGIT).softmax(1).numpy()
            if done == updates or done % math.ceil(updates / REPORTS) == 0:
                analysis = Analysis(mdp, policy)
                entropy = -float(analysis.stationary @ (policy * np.log(policy)).sum(1))
                report({"step": done, "gain": analysis.gain, "entropy_policy": entropy})
        best = prepared.info["optimal_gain"]
        metrics = {
            "train_seconds": time.perf_counter() - started,
            "gain": analysis.gain,
            "optimal_gain": best,
            "gap": best - analysis.gain,
            "entropy_policy": entropy,
            "largest_advantage": float(abs(analysis.advantages).max()),
            "mixing": math.nan if analysis.mixing is None else analysis.mixing,
            "textbook_bound": analysis.textbook_bound,
            "advantage_bound": analysis.advantage_bound,
        }
        model = Bundle({"kind": "mdp"}, {"policy": policy})
        return Outcome(metrics, model, _example_tables(analysis))


def _example_tables(analysis: Analysis) -> list[Json]:
    actions = range(analysis.policy.shape[1])
    columns = ["state", "μ", *(f"π({a})" for a in actions), *(f"A({a})" for a in actions)]
    table = np.column_stack([analysis.stationary.clip(min=0), analysis.policy, analysis.advantages])
    distances = [[t, d] for t, d in enumerate(analysis.distances, 1) if t.bit_count() == 1]
    return [
        example_table(
            "The policy",
            columns,
            [[state, *row] for state, row in enumerate(table.tolist())],
            is_shareable=True,
        ),
        example_table("Mixing", ["t", "d(t)"], distances, is_shareable=True),
    ]
