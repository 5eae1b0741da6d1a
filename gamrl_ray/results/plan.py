"""What a sweep is meant to run. Scheduling and tables need nothing of the task but this."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from gamrl_ray.migrations import with_spaces
from gamrl_ray.results.cells import ALGORITHM, SIZE, Cell
from gamrl_ray.results.layout import Layout, Objective
from gamrl_ray.results.records import Phase, Record, Replicate, Setting
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json, validated

# Evaluation seeds count from 0, and tuning seeds from here, so the two never meet.
FIRST_TUNING_SEED = 1000
# Once a cell has this many trials of its own to go by, it does without its neighbours'.
LEARNING_TRIALS = 12
AxisValue = bool | int | float | str


@dataclass(frozen=True)
class _Budget:
    """A cell and its number of trials, as they are stored."""

    size: int
    algorithm: str
    proposals: int
    axes: dict[str, AxisValue] = field(default_factory=dict)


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
    # Each cell's number of trials.
    budgets: dict[Any, int] = field(default_factory=dict)
    # By the name of a cell without its size.
    spaces: dict[str, SearchSpace] = field(default_factory=dict)
    # The axes besides the size and the algorithm, with their values.
    grid: dict[str, list[AxisValue]] = field(default_factory=dict)
    # As the user gave them.
    search: list[str] = field(default_factory=list)
    fix: list[str] = field(default_factory=list)
    # The total of the budgets, before finite searches were cut to their size.
    num_samples: int = 0
    sampler: str = "tpe"
    search_seed: int = 0
    # A cell's best trials, which run on more tuning seeds before one is chosen.
    finalists: int = 0
    finalist_seeds: int = 0
    eval_default: bool = False
    # The settings that change the prior, so that algorithms may not share one.
    prior_settings: list[str] = field(default_factory=list)
    can_be_extended: bool = True
    # What --objective gave in place of the task's own.
    chosen_objectives: list[Objective] = field(default_factory=list)
    # By the names of cells: those that each learns from, nearest first, and how many trials they
    # already had when it was added.
    neighbours: dict[str, dict[str, int]] = field(default_factory=dict)

    @property
    def objectives(self) -> list[Objective]:
        return self.chosen_objectives or [self.layout.own_objective]

    @property
    def objective(self) -> Objective:
        """The one that chooses a cell's winner."""
        return self.objectives[0]

    @property
    def cells(self) -> list[Cell]:
        return list(self.budgets)

    @property
    def sizes(self) -> list[int]:
        return sorted({cell.size for cell in self.cells})

    @property
    def algorithms(self) -> list[str]:
        return list(dict.fromkeys(cell.algorithm for cell in self.cells))

    @property
    def axes(self) -> dict[str, list[Any]]:
        return {SIZE: self.sizes, **self.grid, ALGORITHM: self.algorithms}

    def combinations(self, *without: str) -> list[Cell]:
        """Of the other axes' values, as far as some cell has them."""
        axes = {name: values for name, values in self.axes.items() if name not in without}
        every = (Cell(dict(zip(axes, values, strict=True))) for values in product(*axes.values()))
        return [each for each in every if self.cells_at(each)]

    def cells_at(self, values: Mapping[str, Any]) -> list[Cell]:
        """A cell that lacks an axis stands for all of its values."""
        return [cell for cell in self.cells if cell.agrees_with(values)]

    def space(self, cell: Cell) -> SearchSpace:
        return self.spaces[str(cell.without(SIZE))]

    @property
    def searched(self) -> list[str]:
        """The settings that any cell's search varies."""
        return list(dict.fromkeys(x for cell in self.cells for x in self.space(cell).dimensions))

    @property
    def runs(self) -> int:
        """Of the search and the winners' evaluation."""
        seeds = sum(self.tuning_seeds * n + self.eval_seeds for n in self.budgets.values())
        return seeds * len(self.variants)

    def horizon(self, trial: int) -> int:
        """How many of its cell's first trials a trial is built from, and so waits for."""
        return max(trial - self.search_batch + 1, 0)

    def neighbour_horizons(self, cell: Cell, trial: int) -> dict[Cell, int]:
        """The same for each of the cells that it learns from."""
        named = self.neighbours.get(str(cell), {}) if trial else {}
        if self.horizon(trial) >= LEARNING_TRIALS:
            return {}
        return {
            other: min(self.budgets[other], max(named[str(other)], self.horizon(trial)))
            for other in filter(None, map(self._named.get, named))
        }

    @cached_property
    def _named(self) -> dict[str, Cell]:
        return {str(cell): cell for cell in self.budgets}

    def seeds(self, phase: Phase, is_final: bool = False) -> range:
        if phase == "eval":
            return range(self.eval_seeds)
        end = FIRST_TUNING_SEED + self.tuning_seeds
        return range(end, end + self.finalist_seeds) if is_final else range(FIRST_TUNING_SEED, end)

    def settings(
        self, cell: Cell, params: Json, trial: int | None, is_final: bool = False
    ) -> list[Setting]:
        """The runs of a numbered trial, or without a number those that evaluate `params`."""
        phase: Phase = "eval" if trial is None else "search"
        shared = phase, trial, self.space(cell).fingerprint, cell.options
        return [
            Setting(cell.size, cell.algorithm, seed, params, variant, *shared)
            for seed in self.seeds(phase, is_final)
            for variant in self.variants
        ]

    def run_id(self, setting: Setting) -> str:
        space = self.spaces.get(str(setting.cell.without(SIZE)))
        return setting.run_id((space and space.task_id) or self.task_id)

    def replicate_of(self, setting: Setting) -> Replicate:
        """Runs share a preparation unless their settings change the prior."""
        space, params = self.space(setting.cell), setting.params
        names = sorted(params.keys() & space.prior_settings)
        prior = tuple((name, params[name]) for name in names if params[name] != space.implied[name])
        return replace(setting.replicate, prior=prior)

    def to_json(self) -> Json:
        budgets = [_Budget(x.size, x.algorithm, n, x.options) for x, n in self.budgets.items()]
        return asdict(replace(self, budgets={})) | {"budgets": list(map(asdict, budgets))}

    @classmethod
    def from_json(cls, stored: Json, source: object, records: Iterable[Record] = ()) -> "Plan":
        stored = with_spaces(stored, (record.setting.to_json() for record in records))
        plan = validated(cls, stored | {"budgets": {}}, source)
        budgets = {
            Cell({SIZE: each.size, ALGORITHM: each.algorithm} | each.axes): each.proposals
            for each in validated(list[_Budget], stored.get("budgets"), source)
        }
        return replace(plan, budgets=budgets)
