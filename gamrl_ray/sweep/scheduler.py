"""Which job comes next, and what to do with each outcome. Knows nothing of Ray."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from gamrl_ray.errors import DamagedFileError
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Cell, Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Replicate, Setting
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.pruning import PruningThreshold, threshold_for
from gamrl_ray.sweep.search import propose
from gamrl_ray.tasks.base import Task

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
        self._ready: deque[Job] = deque()
        self._open: Counter[Cell] = Counter()
        self._attempts: Counter[tuple[str, bool]] = Counter()
        self._waiting: dict[Replicate, list[Job]] = defaultdict(list)
        self._prepared: set[Replicate] = set()
        self._foreseen: list[Replicate] = []

    def start(self, plan: Plan) -> None:
        self.plan = self.ranking.plan = plan
        for cell in plan.budgets:
            self._advance(cell)
        sizes = sorted({cell.size for cell, runs in self._open.items() if runs})
        self._foreseen = [each for size in sizes for each in plan.replicates(size, "eval")]

    @property
    def is_finished(self) -> bool:
        return not self._open.total()

    def next_job(self) -> Job | None:
        # With nothing else to do, prepare what the evaluation runs will need, the largest first.
        while not self._ready and self._foreseen and not self.is_finished:
            self._is_prepared(self._foreseen.pop())
        return self._ready.popleft() if self._ready else None

    def prepared(self, job: Job, bundle: Bundle) -> None:
        bundle.write(self.folder.cache_path(job.key))
        self._prepared.add(job.replicate)
        self._ready += self._waiting.pop(job.replicate)

    def finished(self, record: Record, model: Bundle | None) -> None:
        if model is not None:
            model.write(self.folder.model_path(record.run_id))
        record.write(self.folder.record_path(record.run_id))
        self.ranking.add(self._slim(record))
        for listener in self.listeners:
            listener(record)
        cell = Cell(record.setting.size, record.setting.algorithm)
        self._open[cell] -= 1
        if not self._open[cell]:
            self._advance(cell)

    def failed(self, job: Job, failure: Failure) -> None:
        self._attempts[job.key, failure.lost_worker] += 1
        allowed = MOST_LOSSES if failure.lost_worker else self.retries
        if not failure.permanent and self._attempts[job.key, failure.lost_worker] <= allowed:
            self._ready.appendleft(job)
        elif job.setting is not None:
            self.finished(Record(job.key, job.setting, "failed", error=failure.traceback), None)
        else:
            # Each failure can open a cell's next batch, whose runs then join those waiting.
            while self._waiting[job.replicate]:
                self.failed(self._waiting[job.replicate].pop(), replace(failure, permanent=True))
            del self._waiting[job.replicate]

    def _advance(self, cell: Cell) -> None:
        """Open the runs that the cell's first unfinished batch lacks, or else its evaluation."""
        plan, ranking, budget = self.plan, self.ranking, self.plan.budgets[cell]
        first = next((n for n in range(budget) if not ranking.is_finished(cell, n)), None)
        thresholds: dict[Replicate, PruningThreshold | None] = {}
        if first is None:
            winner = ranking.winner(cell)
            settings = plan.settings(cell, winner.params, None) if winner else []
        else:
            start = first - first % plan.search_batch
            batch = range(start, min(start + plan.search_batch, budget))
            trials = zip(propose(self.task, ranking, cell, batch), batch, strict=True)
            settings = [each for trial in trials for each in plan.settings(cell, *trial)]
            thresholds = {
                x: threshold_for(ranking, cell, x, start)
                for x in plan.replicates(cell.size, "search")
            }
        for setting in settings:
            if not ranking.has(setting):
                replicate = setting.replicate
                job = Job(
                    setting.run_id(plan.task_id), replicate, setting, thresholds.get(replicate)
                )
                self._open[cell] += 1
                queue = self._ready if self._is_prepared(replicate) else self._waiting[replicate]
                queue.append(job)

    def _is_prepared(self, replicate: Replicate) -> bool:
        """If not, see to it that the preparation is under way."""
        if replicate in self._prepared or replicate in self._waiting:
            return replicate in self._prepared
        key = replicate.key(self.plan.task_id)
        try:
            Bundle.read(self.folder.cache_path(key))
        except (FileNotFoundError, DamagedFileError):
            self._waiting[replicate] = []
            self._ready.appendleft(Job(key, replicate))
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
