"""What a sweep is meant to run."""

from dataclasses import asdict, dataclass, replace

from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Phase, Replicate, Setting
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
    # Trials of one cell that may run at once. Each batch sees only the batches before it.
    search_batch: int
    # By algorithm, the settings that the search varies, and those of them that take few values.
    searched: dict[str, list[str]]
    choices: dict[str, list[str]]
    budgets: dict[Cell, int]

    @property
    def sizes(self) -> list[int]:
        return sorted({cell.size for cell in self.budgets})

    @property
    def algorithms(self) -> list[str]:
        return list(dict.fromkeys(cell.algorithm for cell in self.budgets))

    @property
    def runs(self) -> int:
        seeds = sum(self.tuning_seeds * n + self.eval_seeds for n in self.budgets.values())
        return seeds * len(self.variants)

    def replicates(self, size: int, phase: Phase) -> list[Replicate]:
        seeds = range(self.eval_seeds)
        if phase == "search":
            seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.tuning_seeds)
        return [
            Replicate(size, seed, variant, phase) for seed in seeds for variant in self.variants
        ]

    def settings(self, cell: Cell, params: Json, trial: int | None) -> list[Setting]:
        """The runs of a numbered trial, or without a number those that evaluate `params`."""
        return [
            Setting(
                cell.size, cell.algorithm, each.seed, params, each.variant, each.phase, trial
            )
            for each in self.replicates(cell.size, "eval" if trial is None else "search")
        ]

    def to_json(self) -> Json:
        budgets = [asdict(cell) | {"proposals": n} for cell, n in self.budgets.items()]
        return vars(self) | {"layout": asdict(self.layout), "budgets": budgets}

    @classmethod
    def from_json(cls, stored: Json, source: object) -> "Plan":
        plan = validated(cls, stored | {"budgets": {}}, source)
        budgets = validated(list[_Budget], stored.get("budgets"), source)
        return replace(plan, budgets={Cell(x.size, x.algorithm): x.proposals for x in budgets})
