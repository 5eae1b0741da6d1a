"""A loss of your own against DPG, each tuned over the same batch sizes."""

import sys

from torch import Tensor

from gamrl_ray import LossState, Minibatch, MotifTask, OffPolicy, Scores, run_sweep


class LogVariance(OffPolicy):
    """VarGrad (Richter et al. 2020): log π - log p is the same for all x only where π = p."""

    needs_positive_energy = True

    def loss(self, samples: Minibatch, scores: Scores, state: LossState) -> Tensor:
        return (scores.sequences - samples.log_target).var()


if __name__ == "__main__":
    result = run_sweep(
        MotifTask(),
        algorithms=["dpg_off", LogVariance],
        sizes=[500],
        search={"batch_size": [32, 64, 128]},
        num_samples=16,
        eval_default=True,
        out=sys.argv[1] if len(sys.argv) > 1 else "results/log-variance",
    )
    print(result.runs.query("phase == 'eval'").groupby(["algorithm", "role"])["kl"].mean())
