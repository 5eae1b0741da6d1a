"""Which job comes next, and what to do with each outcome. Knows nothing of Ray."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from gamrl_ray.errors import DamagedFileError
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Cell, Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Replicate, Setting
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.pruning import PruningThreshold, threshold_for
from gamrl_ray.sweep.search import CellSearch
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint

# A lost worker is seldom the trial's fault, so it has more attempts than one that raises.
MOST_LOSSES = 6


@dataclass(frozen=True)
class Job:
    """A run, or without a setting the preparation that a replicate's runs share."""

    key: str
    replicate: Replicate
    setting: Setting | None = None
    threshold: PruningThreshold | None = None


@dataclass(frozen=True)
class Failure:
    traceback: str
    # Bad input fails the same way every time.
    permanent: bool = False
    lost_worker: bool = False


class Scheduler:
    def __init__(
        self,
        task: Task,
        folder: SweepFolder,
        plan: Plan,
        retries: int,
        retry_failed: bool,
        say: Say,
    ) -> None:
        self.task, self.folder, self.plan, self.retries = task, folder, plan, retries
        self.ranking = Ranking(plan, map(self._slim, folder.records(say)))
        if retry_failed:
            self.ranking.forget_failures()
        self.listeners: list[Callable[[Record], None]] = []
        # Earlier trials go first, in all cells alike, since later ones wait for them.
        self._ready: list[tuple[float, int, Job]] = []
        self._arrivals, self._keys = count(), dict[Replicate, str]()
        self._searches: dict[Cell, CellSearch] = {}
        # By cell: how many of its first trials have finished.
        self._finished: Counter[Cell] = Counter()
        self._open: Counter[Cell] = Counter()
        self._attempts: Counter[tuple[str, bool]] = Counter()
        self._waiting: dict[Replicate, list[Job]] = defaultdict(list)
        self._prepared: set[Replicate] = set()
        self._foreseen: list[Replicate] = []

    def start(self, plan: Plan) -> None:
        self.plan = self.ranking.plan = plan
        for cell in plan.budgets:
            if self.task.has_adopted(cell.algorithm):
                self._searches[cell] = CellSearch(self.ranking, cell, self.task.settings())
                self._advance(cell)
        # With nothing else to do, prepare what the evaluation runs will need.
        for cell in sorted(+self._open, key=lambda cell: cell.size):
            space = plan.spaces[cell.algorithm]
            if not space.dimensions.keys() & plan.prior_settings:
                self._foreseen += map(
                    self.task.replicate_of, plan.settings(cell, space.defaults, None)
                )

    @property
    def is_finished(self) -> bool:
        return not self._open.total()

    def next_job(self) -> Job | None:
        while not self._ready and self._foreseen and not self.is_finished:
            self._is_prepared(self._foreseen.pop())
        return heapq.heappop(self._ready)[2] if self._ready else None

    def checkpointed(self, job: Job, bundle: Bundle) -> None:
        """A job that gets on may lose any number of workers."""
        bundle.write(self.folder.checkpoint_path(job.key))
        self._attempts.pop((job.key, True), None)

    def prepared(self, job: Job, bundle: Bundle) -> None:
        bundle.write(self.folder.cache_path(job.key))
        self.folder.checkpoint_path(job.key).unlink(missing_ok=True)
        self._prepared.add(job.replicate)
        for waiting in self._waiting.pop(job.replicate):
            self._queue(waiting)

    def finished(self, record: Record, model: Bundle | None) -> None:
        if model is not None:
            self.folder.model_files(record.run_id).write(model, record)
        record.write(self.folder.record_path(record.run_id))
        self.folder.checkpoint_path(record.run_id).unlink(missing_ok=True)
        self.ranking.add(self._slim(record))
        for listener in self.listeners:
            listener(record)
        cell = Cell(record.setting.size, record.setting.algorithm)
        self._open[cell] -= 1
        self._advance(cell)

    def failed(self, job: Job, failure: Failure) -> None:
        self._attempts[job.key, failure.lost_worker] += 1
        allowed = MOST_LOSSES if failure.lost_worker else self.retries
        if not failure.permanent and self._attempts[job.key, failure.lost_worker] <= allowed:
            self._queue(job, is_urgent=True)
        elif job.setting is not None:
            self.finished(Record(job.key, job.setting, "failed", error=failure.traceback), None)
        else:
            # Each failure can open a cell's next trial, whose runs then join those waiting.
            while self._waiting[job.replicate]:
                self.failed(self._waiting[job.replicate].pop(), replace(failure, permanent=True))
            del self._waiting[job.replicate]

    def cache_key(self, replicate: Replicate) -> str:
        if replicate not in self._keys:
            code = plug_in_fingerprint(*self.task.with_settings(dict(replicate.prior)).classes())
            self._keys[replicate] = replicate.key(self.plan.task_id + (code or ""))
        return self._keys[replicate]

    def _advance(self, cell: Cell) -> None:
        """Open each trial whose horizon has finished; then the finalists; then the evaluation."""
        plan, ranking, search = self.plan, self.ranking, self._searches[cell]
        while self._finished[cell] < plan.budgets[cell] and ranking.is_finished(
            cell, self._finished[cell]
        ):
            self._finished[cell] += 1
        while (
            search.given < plan.budgets[cell] and plan.horizon(search.given) <= self._finished[cell]
        ):
            number = search.given
            self._open_runs(
                cell, plan.settings(cell, search.next_trial(), number), plan.horizon(number)
            )
        if not self._open[cell]:
            self._open_runs(cell, ranking.finalist_settings(cell))
        if not self._open[cell]:
            winner, default = ranking.winner_settings(cell), ranking.default_settings(cell)
            self._open_runs(cell, winner if winner == default else winner + default)

    def _open_runs(self, cell: Cell, settings: list[Setting], peers: int = 0) -> None:
        """Those that have no record. They may be pruned against the cell's first `peers` trials."""
        for setting in settings:
            if self.ranking.record_of(setting) is None:
                threshold = threshold_for(self.ranking, cell, setting.replicate, peers)
                replicate = self.task.replicate_of(setting)
                job = Job(setting.run_id(self.plan.task_id), replicate, setting, threshold)
                self._open[cell] += 1
                if self._is_prepared(replicate):
                    self._queue(job)
                else:
                    self._waiting[replicate].append(job)

    def _queue(self, job: Job, is_urgent: bool = False) -> None:
        trial = job.setting.proposal if job.setting else None
        rank = -1 if is_urgent else math.inf if trial is None else trial
        heapq.heappush(self._ready, (rank, next(self._arrivals), job))

    def _is_prepared(self, replicate: Replicate) -> bool:
        """If not, see to it that the preparation is under way."""
        if replicate in self._prepared or replicate in self._waiting:
            return replicate in self._prepared
        key = self.cache_key(replicate)
        try:
            Bundle.read(self.folder.cache_path(key))
        except (FileNotFoundError, DamagedFileError):
            self._waiting[replicate] = []
            self._queue(Job(key, replicate), is_urgent=True)
            return False
        self._prepared.add(replicate)
        return True

    def _slim(self, record: Record) -> Record:
        """Only what the search needs, so that the driver's memory hardly grows."""
        metric = self.plan.layout.objective.metric
        return Record(
            record.run_id,
            record.setting,
            record.status,
            metrics={metric: record.metrics.get(metric)},
            curve=[{metric: point.get(metric)} for point in record.curve],
            error=record.error and record.reason,
            results_version=record.results_version,
        )
