"""Which job comes next, and what to do with each outcome. It knows neither Ray nor the task."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from gamrl_ray.errors import DamagedFileError
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.jobs import Failure, Job
from gamrl_ray.sweep.pruning import peers_of
from gamrl_ray.sweep.queue import JobQueue
from gamrl_ray.sweep.search import CellSearch

# A lost worker is seldom the trial's fault, so it has more attempts than one that raises.
MOST_LOSSES = 6


class Scheduler:
    def __init__(
        self, folder: SweepFolder, plan: Plan, retries: int, retry_failed: bool, say: Say
    ) -> None:
        self.folder, self.plan, self.retries = folder, plan, retries
        self.ranking = Ranking(plan, map(self._slim, folder.records(say)))
        if retry_failed:
            self.ranking.forget_failures()
        self.listeners: list[Callable[[Record], None]] = []
        self._ready = JobQueue()
        for record in self.ranking.runs():
            self._ready.note(record)
        self._searches: dict[Cell, CellSearch] = {}
        self._searching: set[Cell] = set()
        # By cell: how many of its first trials have finished, and how many of its runs are open.
        self._finished: Counter[Cell] = Counter()
        self._open: Counter[Cell] = Counter()
        # By cell: the cells whose next trial waits for one of its own.
        self._held_up: dict[Cell, dict[Cell, None]] = defaultdict(dict)
        self._attempts: Counter[tuple[str, bool]] = Counter()
        # By the key of a preparation: the runs that wait for it.
        self._waiting: dict[str, list[Job]] = defaultdict(list)
        self._prepared: set[str] = set()
        # Evaluation runs to prepare for while there is nothing else to do.
        self._foreseen: list[Setting] = []

    def start(self, plan: Plan, cells: list[Cell]) -> None:
        """The plan's other cells keep their runs, and get no more."""
        self.plan = self.ranking.plan = plan
        self._searches = {cell: CellSearch(self.ranking, cell) for cell in cells}
        self._searching = set(cells)
        for cell in cells:
            self._advance(cell)
        for cell in sorted(+self._open, key=lambda cell: cell.size):
            space = plan.space(cell)
            if not space.searches_prior:
                self._foreseen += plan.settings(cell, space.defaults, None)

    @property
    def is_finished(self) -> bool:
        return not self._open.total()

    @property
    def evaluations_to_come(self) -> int:
        """The runs that will open all at once as the cells' searches end."""
        return len(self._searching) * self.plan.eval_seeds * len(self.plan.variants)

    def next_job(self) -> Job | None:
        while not self._ready and self._foreseen and not self.is_finished:
            self._prepare_for(self._foreseen.pop())
        return self._ready.pop(self.plan) if self._ready else None

    def checkpointed(self, job: Job, bundle: Bundle) -> None:
        """Each checkpoint starts the count of lost workers again."""
        bundle.write(self.folder.checkpoint_path(job.key))
        self._attempts.pop((job.key, True), None)

    def done(self, job: Job, record: Record | None, bundle: Bundle | None) -> None:
        """With what `do_job` gave."""
        if record is not None:
            self._record(record, bundle)
        elif bundle is not None:
            bundle.write(self.folder.cache_path(job.key))
            self._prepared.add(job.key)
            for waiting in self._waiting.pop(job.key):
                self._ready.push(waiting)
        self.folder.checkpoint_path(job.key).unlink(missing_ok=True)

    def failed(self, job: Job, failure: Failure) -> None:
        self._attempts[job.key, failure.lost_worker] += 1
        allowed = MOST_LOSSES if failure.lost_worker else self.retries
        if not failure.permanent and self._attempts[job.key, failure.lost_worker] <= allowed:
            self._ready.push(job, is_urgent=True)
        elif job.preparation:
            self.done(job, Record(job.key, job.setting, "failed", error=failure.traceback), None)
        else:
            # Each failure can open a cell's next trial, whose runs then join those waiting.
            while self._waiting[job.key]:
                self.failed(self._waiting[job.key].pop(), replace(failure, permanent=True))
            del self._waiting[job.key]

    def _record(self, record: Record, model: Bundle | None) -> None:
        if model is not None:
            self.folder.model_files(record.run_id).write(model, record)
        record.write(self.folder.record_path(record.run_id))
        self.ranking.add(self._slim(record))
        for listener in self.listeners:
            listener(record)
        self._ready.note(record)
        self._open[cell := record.setting.cell] -= 1
        for each in (cell, *self._held_up.pop(cell, ())):
            self._advance(each)

    def _count_finished(self, cell: Cell) -> int:
        while self.ranking.is_finished(cell, self._finished[cell]):
            self._finished[cell] += 1
        return self._finished[cell]

    def _awaited(self, cell: Cell, trial: int) -> Cell | None:
        """A cell that has yet to finish the trials which this one is built from."""
        horizons = {cell: self.plan.horizon(trial)} | self.plan.neighbour_horizons(cell, trial)
        late = (x for x, n in horizons.items() if self._count_finished(x) < n)
        return next((each for each in late if each in self._searches), None)

    def _advance(self, cell: Cell) -> None:
        """Open each trial whose horizon has finished; then the finalists; then the evaluation."""
        plan, ranking, search = self.plan, self.ranking, self._searches[cell]
        while (number := len(search.given)) < plan.budgets[cell]:
            if awaited := self._awaited(cell, number):
                if awaited != cell:
                    self._held_up[awaited][cell] = None
                return
            settings = plan.settings(cell, search.next_trial(), number)
            self._open_runs(cell, settings, plan.horizon(number))
        if not self._open[cell]:
            self._open_runs(cell, ranking.finalist_settings(cell))
        if not self._open[cell]:
            self._searching.discard(cell)
            self._open_runs(cell, ranking.evaluation_settings(cell))

    def _open_runs(self, cell: Cell, settings: list[Setting], horizon: int = 0) -> None:
        """Those that have no record. They may be pruned against the trials before `horizon`."""
        for setting in settings:
            if self.ranking.record_of(setting) is None:
                peers = peers_of(self.ranking, cell, setting.replicate, horizon)
                key = self._prepare_for(setting)
                job = Job(self.plan.run_id(setting), setting, key, peers)
                self._open[cell] += 1
                if key in self._prepared:
                    self._ready.push(job)
                else:
                    self._waiting[key].append(job)

    def _prepare_for(self, setting: Setting) -> str:
        """Gives the key of the run's preparation, which is then cached or under way."""
        key = self.plan.replicate_of(setting).key(self.plan.space(setting.cell).preparation_id)
        if key not in self._prepared and key not in self._waiting:
            try:
                Bundle.read(self.folder.cache_path(key))
                self._prepared.add(key)
            except (FileNotFoundError, DamagedFileError):
                self._waiting[key] = []
                self._ready.push(Job(key, setting), is_urgent=True)
        return key

    def _slim(self, record: Record) -> Record:
        """Only what the search needs, so that the driver's memory hardly grows."""
        metric = self.plan.objective.metric
        return Record(
            record.run_id,
            record.setting,
            record.status,
            record.seconds,
            cpu_seconds=record.cpu_seconds,
            metrics={x.metric: record.metrics.get(x.metric) for x in self.plan.objectives},
            curve=[{metric: point.get(metric)} for point in record.curve],
            error=record.error and record.reason,
        )
