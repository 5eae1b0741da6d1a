"""Trajectory balance from torchgfn on DNA 8-mers. It runs in an environment of its own.

python torchgfn_peer.py REWARDS SECONDS BATCH LR prints seconds, reward evaluations and exact KL.
"""

import csv
import sys
import time
from pathlib import Path

import torch
from gfn.env import DiscreteEnv
from gfn.estimators import DiscretePolicyEstimator
from gfn.gflownet import TBGFlowNet
from gfn.preprocessors import Preprocessor
from gfn.states import DiscreteStates
from gfn.utils.modules import MLP
from torch.nn.functional import one_hot

LENGTH, BASES, EMPTY, POINTS = 8, 4, -1, 12
PLACES = BASES ** torch.arange(LENGTH).flip(0)


class Strings(DiscreteEnv):
    """Written from left to right, so each state has one parent."""

    def __init__(self, log_rewards):
        self.log_rewards = log_rewards
        first, sink = torch.full((LENGTH,), EMPTY), torch.full((LENGTH,), EMPTY - 1)
        super().__init__(BASES + 1, first, (LENGTH,), sf=sink)

    def make_states_class(self):
        class States(DiscreteStates):
            state_shape, s0, sf, n_actions = self.state_shape, self.s0, self.sf, self.n_actions

            def _compute_forward_masks(self):
                is_full = self.tensor[..., -1:] != EMPTY
                return torch.cat([~is_full.expand(*self.batch_shape, BASES), is_full], -1)

            def _compute_backward_masks(self):
                return torch.ones(*self.batch_shape, BASES, dtype=torch.bool)

        return States

    def step(self, states, actions):
        filled = (states.tensor != EMPTY).sum(-1, keepdim=True)
        return self.States(states.tensor.scatter(-1, filled, actions.tensor))

    def backward_step(self, states, actions):
        filled = (states.tensor != EMPTY).sum(-1, keepdim=True)
        return self.States(states.tensor.scatter(-1, filled - 1, EMPTY))

    def log_reward(self, states):
        return self.log_rewards[(states.tensor * PLACES).sum(-1)]


class OneHot(Preprocessor):
    def preprocess(self, states):
        return one_hot(states.tensor - EMPTY, BASES + 1).flatten(-2).float()


@torch.no_grad()
def exact_kl(policy, strings):
    log_policy = torch.zeros(1)
    for length in range(LENGTH):
        prefixes = torch.arange(BASES**length)[:, None] * PLACES[length] * BASES // PLACES % BASES
        prefixes[:, length:] = EMPTY
        logits = policy(strings.States(prefixes))[:, :BASES]
        log_policy = (log_policy[:, None] + logits.log_softmax(1)).flatten()
    log_target = strings.log_rewards.double().log_softmax(0)
    return float(log_target.exp() @ (log_target - log_policy))


def main(path, seconds, batch_size, lr):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with Path(path).open(newline="") as file:
        rows = sorted(list(csv.reader(file))[1:])
    strings = Strings(torch.tensor([float(reward) for _, reward in rows]).log())
    inputs = LENGTH * (BASES + 1)
    policy = DiscretePolicyEstimator(MLP(inputs, BASES + 1), BASES + 1, OneHot(inputs))
    flows = TBGFlowNet(policy, None, constant_pb=True)
    groups = [{"params": policy.parameters()}, {"params": [flows.logZ], "lr": 0.1}]
    adam, taken, evaluations = torch.optim.Adam(groups, lr), 0.0, 0
    for point in range(1, POINTS + 1):
        started = time.perf_counter() - taken
        while (taken := time.perf_counter() - started) < seconds * (point / POINTS) ** 2:
            # As ours does, the rate falls linearly to 0.
            adam.param_groups[0]["lr"] = lr * (1 - taken / seconds)
            paths = flows.sample_trajectories(strings, batch_size, save_logprobs=True)
            adam.zero_grad()
            flows.loss(strings, paths, recalculate_all_logprobs=False).backward()
            adam.step()
            evaluations += batch_size
        print(taken, evaluations, exact_kl(policy, strings), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
