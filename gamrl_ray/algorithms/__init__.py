"""Algorithms that train a policy π from log P(x) alone."""

from gamrl_ray.algorithms.contrastive_twist import ContrastiveTwist
from gamrl_ray.algorithms.distill import Distill
from gamrl_ray.algorithms.distill_cyclic import DistillCyclic
from gamrl_ray.algorithms.dpg_actor_critic import DpgActorCritic
from gamrl_ray.algorithms.dpg_baseline import DpgBaseline
from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.algorithms.f_dpg import FDpg
from gamrl_ray.algorithms.grpo import Grpo
from gamrl_ray.algorithms.log_variance import LogVariance
from gamrl_ray.algorithms.on_policy import DpgOn, Reinforce
from gamrl_ray.algorithms.ppo import Ppo
from gamrl_ray.algorithms.rloo import Rloo
from gamrl_ray.algorithms.trajectory_balance import TrajectoryBalance
from gamrl_ray.training.algorithm import Algorithm

ALGORITHMS: dict[str, Algorithm] = {
    "distill": Distill(),
    "dpg_off": DpgOff(),
    "dpg_on": DpgOn(lr=5e-3),
    "reinforce": Reinforce(lr=5e-3),
    "dpg_baseline": DpgBaseline(),
    "dpg_actor_critic": DpgActorCritic(),
    "f_dpg": FDpg(),
    "f_dpg_forward_kl": FDpg(lr=2e-2, divergence="forward_kl"),
    "f_dpg_reverse_kl": FDpg(divergence="reverse_kl"),
    "f_dpg_total_variation": FDpg(lr=3e-3, divergence="total_variation"),
    "trajectory_balance": TrajectoryBalance(),
    "distill_cyclic": DistillCyclic(),
    "log_variance": LogVariance(),
    "contrastive_twist": ContrastiveTwist(lr=1e-2),
    "ppo": Ppo(),
    "grpo": Grpo(),
    "rloo": Rloo(),
}
