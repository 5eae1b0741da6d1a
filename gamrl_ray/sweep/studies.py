"""Optuna studies, derived from the records: `optuna.db`, and the settings' importances."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import optuna
import sqlalchemy
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import Say
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import digest
from gamrl_ray.sweep.search import as_optuna
from gamrl_ray.sweep.trial_rows import add_trial

# With fewer distinct results, an importance is mostly noise.
FEWEST_TRIALS = 8
_FAULTS = sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.OptunaError, RuntimeError, OSError


def _trial(ranking: Ranking, cell: Cell, number: int, space: SearchSpace) -> FrozenTrial:
    runs, objectives = ranking.trial(cell, number), ranking.plan.objectives
    statuses, losses = {run.status for run in runs}, ranking.losses(cell, number)
    values = [each.sign * loss for each, loss in zip(objectives, losses, strict=True)]
    metric, is_scored = objectives[0].metric, max(losses) < math.inf
    state = TrialState.PRUNED if "pruned" in statuses else TrialState.COMPLETE
    if statuses & {"diverged", "failed"} or not (is_scored or "pruned" in statuses):
        state = TrialState.FAIL
    reports = (
        [point.get(metric) for point in each]
        for each in zip(*(x.curve for x in runs), strict=False)
    )
    means = {n: sum(filter(None, x)) / len(x) for n, x in enumerate(reports) if None not in x}
    return optuna.trial.create_trial(
        state=state,
        values=values if is_scored else None,
        intermediate_values=means,
        user_attrs={"run_ids": [run.run_id for run in runs], "status": sorted(statuses)},
        **as_optuna(space, runs[0].setting.params),
    )


def _stamp(trial: FrozenTrial) -> str:
    shapes = {name: repr(each) for name, each in trial.distributions.items()}
    return digest([trial.user_attrs, trial.state.name, shapes])


def open_storage(path: Path) -> optuna.storages.RDBStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url = sqlalchemy.URL.create("sqlite", database=str(path.absolute()))
    storage = optuna.storages.RDBStorage(url.render_as_string())
    # It can be made again, so it need not wait for the disk.
    sqlalchemy.event.listen(
        storage.engine, "connect", lambda each, _: each.execute("PRAGMA synchronous=OFF")
    )
    storage.engine.dispose()
    return storage


class Database:
    """A study a cell, under the cell's name. Trials enter in order, so they keep their numbers."""

    def __init__(self, path: Path, ranking: Ranking, say: Say) -> None:
        self.path, self.ranking, self.say = path, ranking, say
        # How many trials each study has.
        self._counts: dict[Cell, int] = {}
        with self._optional():
            try:
                self._open(path)
            except _FAULTS:  # damaged, or of another Optuna
                path.unlink(missing_ok=True)
                self._open(path)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """It is a copy, so a sweep goes on without it."""
        try:
            yield
        except _FAULTS as error:
            self._counts.clear()
            reason = str(error.__cause__ or error).partition("\n")[0]
            self.say(f"warning: {self.path} is behind until the next `gamrl tables`: {reason}")

    def follow(self, record: Record) -> None:
        if (cell := record.setting.cell) in self._counts:
            with self._optional():
                self._extend(cell)

    def _open(self, path: Path) -> None:
        storage = open_storage(path)
        self._engine, objectives = storage.engine, self.ranking.plan.objectives
        directions = [
            StudyDirection.MINIMIZE if each.minimise else StudyDirection.MAXIMIZE
            for each in objectives
        ]
        for cell in self.ranking.plan.cells:
            create = partial(
                optuna.create_study, storage=storage, study_name=str(cell), directions=directions
            )
            study = create(load_if_exists=True)
            stored = study.get_trials(deepcopy=False)
            pairs = zip(stored, self._trials(cell, 0), strict=False)
            if sum(_stamp(old) == _stamp(new) for old, new in pairs) < len(stored):
                optuna.delete_study(study_name=str(cell), storage=storage)
                create()
                stored = []
            self._counts[cell] = len(stored)
            self._extend(cell)

    def _trials(self, cell: Cell, start: int) -> Iterator[FrozenTrial]:
        for number in range(start, self.ranking.plan.budgets[cell]):
            if not self.ranking.is_finished(cell, number):
                return
            yield _trial(self.ranking, cell, number, self.ranking.plan.space(cell))

    def _extend(self, cell: Cell) -> None:
        for trial in self._trials(cell, self._counts[cell]):
            add_trial(self._engine, str(cell), self._counts[cell], trial)
            self._counts[cell] += 1


def importances(ranking: Ranking) -> dict[Cell, dict[str, float]]:
    """By PED-ANOVA (Watanabe et al. 2023). Pruned trials count with the best that they reached."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    found = {}
    for cell in ranking.plan.cells:
        space, study = ranking.plan.space(cell), optuna.create_study(direction="minimize")
        for number in ranking.finished(cell):
            if (loss := ranking.loss(cell, number)) < math.inf:
                arguments = as_optuna(space, ranking.params(cell, number) or {})
                study.add_trial(optuna.trial.create_trial(value=loss, **arguments))
        if (
            len({trial.value for trial in study.get_trials(deepcopy=False)}) >= FEWEST_TRIALS
            and len(space.dimensions) > 1
        ):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found[cell] = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return found
