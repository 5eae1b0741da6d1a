"""Sampling in proportion to a column of measured values."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

import torch

from gamrl_ray.energy.table import Listed, RewardTable
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.description import described, new_bundle
from gamrl_ray.evaluation.metrics import Evaluation, assess_shared
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.likelihood import fit_to_sampler
from gamrl_ray.models.network import MAX_HIDDEN, Architecture, check_dimensions
from gamrl_ray.models.networks import restore_network
from gamrl_ray.options import argument, option
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.model_files import keep_private
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.readers import header_option
from gamrl_ray.sequences.rewards import read_log_rewards
from gamrl_ray.sequences.tables import Header
from gamrl_ray.sequences.vocabulary import MAX_LENGTH, Unit, Vocabulary, tokenise
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.tasks.matching.layout import layout_without_data
from gamrl_ray.tasks.matching.task import MatchingTask, check_tokens, network_option
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule

REFERENCE_ESS, VALIDATION_ESS, MOST_DRAWS = 5000, 2000, 500_000


@dataclass(frozen=True)
class TableTask(MatchingTask):
    """Sample in proportion to a column of rewards. The size is the policy's hidden units."""

    name = "table"
    size_name = "hidden"
    file: Path = argument("CSV or TSV, maybe gzipped; a sequence that it lacks has reward 0")
    column: str | None = option(None, "the column that holds the sequences")
    reward: str | None = option(None, "the column that holds their rewards")
    log_reward: str | None = option(None, "or the one that holds natural logarithms of rewards")
    tokens: Unit = option("characters", "what a token is")
    _: KW_ONLY
    header: Header = header_option()
    network: str = network_option("ngram")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            (self.reward is None) != (self.log_reward is None),
            "name the rewards' column with either --reward or --log-reward",
        )

    @cached_property
    def _log_rewards(self) -> dict[str, float]:
        """Sorted, so that the order of the rows changes nothing."""
        name, path = self.reward or self.log_reward or "", Path(self.file).expanduser()
        spelling = (lambda text: " ".join(text.split())) if self.tokens == "words" else str
        found = read_log_rewards(
            path, self.column, name, self.reward is None, spelling, self.header
        )
        return dict(sorted(found.items()))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.covering(self._log_rewards, self.tokens)

    @cached_property
    def _lengths(self) -> tuple[int, int]:
        lengths = {len(tokenise(text, self.tokens)) for text in self._log_rewards}
        return min(lengths), max(lengths)

    @property
    def _is_complete(self) -> bool:
        """Whether it lists every sequence from its least length to its greatest."""
        (shortest, longest), symbols = self._lengths, len(self._vocabulary)
        return len(self._log_rewards) == sum(symbols**n for n in range(shortest, longest + 1))

    def identity(self) -> Json:
        apart = "file", "column", "header", "reward", "log_reward"
        options = {k: v for k, v in super().identity().items() if k not in apart}
        return options | {"file": digest([f"{k} {v}" for k, v in self._log_rewards.items()])}

    def default_sizes(self) -> tuple[int, ...]:
        return (64,)

    def default_algorithms(self) -> tuple[str, ...]:
        return ("dpg_off", "dpg_baseline")

    def algorithms(self) -> Mapping[str, Algorithm]:
        return self.with_lr_up_to(1e-2)

    def default_schedule(self) -> Schedule:
        return Schedule(1500, 50, batch_size=256, target_ess=10_000, linear_decay=True)

    def traits(self) -> Traits:
        """No bound is known, since training may not look at the greatest reward."""
        positive = self._is_complete and -math.inf not in self._log_rewards.values()
        return Traits(bounded=False, positive=positive, fitted_to_data=False, has_data=False)

    def check(self, size: int, algorithm: Algorithm) -> None:
        longest = self._lengths[1]
        require(
            longest <= MAX_LENGTH, f"{self.file} is past the limit of {MAX_LENGTH:,} tokens a row"
        )
        require(size <= MAX_HIDDEN, f"the policy may have at most {MAX_HIDDEN} hidden units")
        check_tokens(len(self._log_rewards), longest)
        check_dimensions(len(self._vocabulary), longest)
        super().check(size, algorithm)

    def layout(self) -> Layout:
        return layout_without_data()

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        seed, bundle, longest = replicate.seed, new_bundle(self._vocabulary), self._lengths[1]
        sequences = self._vocabulary.encode(self._log_rewards).to(device)
        log_rewards = torch.tensor(
            [*self._log_rewards.values()], dtype=torch.float64, device=device
        )
        table, listed = RewardTable(sequences, log_rewards), Listed(sequences)
        stored.store_table(bundle, table)
        keep_private(bundle, "table", "reference")
        shape = len(self._vocabulary), longest, Architecture(hidden=replicate.size)
        start = self.network_class()(*shape, seed).to(device).start_with_long_memory()
        generator = stream(seed, "energy", device)
        if self._is_complete:
            start.make_white_noise(*self._lengths)
        else:
            start = fit_to_sampler(start, listed, seed, generator)
        start.store(bundle, "prior")
        validation, reference = (
            Reference.draw(table, listed, ess, MOST_DRAWS, generator, 4 * ess, longest)
            for ess in (VALIDATION_ESS, REFERENCE_ESS)
        )
        require(
            validation.pool.ess and reference.pool.ess,
            f"{MOST_DRAWS:,} draws found no reward above 0: remove the rows that have 0",
        )
        validation.pool.thinned_to(VALIDATION_ESS, generator).store(bundle, "validation_sample")
        reference.store(bundle)
        evaluation = self.evaluation(bundle, replicate, device)
        described(bundle)["metrics"] = assess_shared(evaluation, generator)
        return bundle

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        table = stored.restore_table(prepared, device)
        reference = stored.restore_reference(prepared, device)
        validation_sample = Pool.restore(prepared, "validation_sample", device)
        start, spent = restore_network(prepared, "prior", device), validation_sample.draws
        problem = Problem(
            Target(reference.proposal, energy=table),
            start,
            validation_sample,
            energy_evaluations=spent,
        )

        return Evaluation(problem, [reference], support=lambda: table.sequences)
