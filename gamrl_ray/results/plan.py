"""What a sweep is meant to run."""

from dataclasses import asdict, dataclass, field, replace

from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Phase, Setting
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json, validated

# Evaluation seeds count from 0, and tuning seeds from here, so the two never meet.
FIRST_TUNING_SEED = 1000


@dataclass(frozen=True)
class Cell:
    size: int
    algorithm: str

    def __str__(self) -> str:
        return f"{self.size}/{self.algorithm}"


@dataclass(frozen=True)
class _Budget(Cell):
    proposals: int


@dataclass(frozen=True)
class Plan:
    name: str
    # Rises with each extension, so that the newest of several copies can be told.
    revision: int
    task: str
    task_id: str
    options: Json
    # When the sweep was made. Each record has its own.
    results_version: int
    layout: Layout
    variants: list[str]
    tuning_seeds: int
    eval_seeds: int
    # Trials of one cell that may run at once.
    search_batch: int
    # By algorithm, the settings that the search varies, and those of them that take few values.
    searched: dict[str, list[str]]
    choices: dict[str, list[str]]
    budgets: dict[Cell, int]
    # By algorithm. A plan of format 1 has none until its sweep is carried on.
    spaces: dict[str, SearchSpace] = field(default_factory=dict)
    # As the user gave them.
    search: list[str] = field(default_factory=list)
    fix: list[str] = field(default_factory=list)
    # The total of the budgets, before finite searches were cut to their size.
    num_samples: int = 0
    sampler: str = "tpe"
    search_seed: int = 0
    # Format 1 searches in whole batches.
    sliding: bool = False
    # A cell's best trials, which run on more tuning seeds before one is chosen.
    finalists: int = 0
    finalist_seeds: int = 0
    eval_default: bool = False
    # The settings that change the prior, so that algorithms may not share one.
    prior_settings: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return sorted({cell.size for cell in self.budgets})

    @property
    def algorithms(self) -> list[str]:
        return list(dict.fromkeys(cell.algorithm for cell in self.budgets))

    @property
    def runs(self) -> int:
        """Of the search and the winners' evaluation."""
        seeds = sum(self.tuning_seeds * n + self.eval_seeds for n in self.budgets.values())
        return seeds * len(self.variants)

    def horizon(self, trial: int) -> int:
        """How many of its cell's first trials a trial is built from, and so waits for."""
        batch = self.search_batch
        return max(trial - batch + 1, 0) if self.sliding else trial - trial % batch

    def seeds(self, phase: Phase, is_final: bool = False) -> range:
        if phase == "eval":
            return range(self.eval_seeds)
        end = FIRST_TUNING_SEED + self.tuning_seeds
        return range(end, end + self.finalist_seeds) if is_final else range(FIRST_TUNING_SEED, end)

    def code(self, algorithm: str) -> str | None:
        return self.spaces[algorithm].code if algorithm in self.spaces else None

    def searched_values(self, algorithm: str, params: Json) -> Json:
        if algorithm in self.spaces:
            return self.spaces[algorithm].searched(params)
        return {name: params[name] for name in self.searched[algorithm]}

    def settings(
        self, cell: Cell, params: Json, trial: int | None, is_final: bool = False
    ) -> list[Setting]:
        """The runs of a numbered trial, or without a number those that evaluate `params`."""
        phase: Phase = "eval" if trial is None else "search"
        code = self.code(cell.algorithm)
        return [
            Setting(cell.size, cell.algorithm, seed, params, variant, phase, trial, code)
            for seed in self.seeds(phase, is_final)
            for variant in self.variants
        ]

    def to_json(self) -> Json:
        budgets = [asdict(cell) | {"proposals": n} for cell, n in self.budgets.items()]
        return asdict(replace(self, budgets={})) | {"budgets": budgets}

    @classmethod
    def from_json(cls, stored: Json, source: object) -> "Plan":
        plan = validated(cls, stored | {"budgets": {}}, source)
        budgets = validated(list[_Budget], stored.get("budgets"), source)
        return replace(plan, budgets={Cell(x.size, x.algorithm): x.proposals for x in budgets})
