"""Feeding the scheduler's jobs to Ray Tune, and Tune's results back."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from gamrl_ray.checkpoints import read_checkpoint
from gamrl_ray.console import say
from gamrl_ray.errors import UserError
from gamrl_ray.results.records import Setting
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.sweep.jobs import Failure, Job
from gamrl_ray.sweep.on_ray.capacity import Capacity, autoscaler_report
from gamrl_ray.sweep.on_ray.cluster import environment
from gamrl_ray.sweep.on_ray.shipping import Shipment
from gamrl_ray.sweep.on_ray.worker import GRACE_SECONDS, Assignment, Message, Worker
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import SweepSettings

Watch = Callable[[Setting, list[dict[str, float | None]]], None]
# With no run ending for this long, the sweep says what it is doing or waiting for.
QUIET_SECONDS, SECONDS_BETWEEN_REPORTS = 30.0, 300.0
TUNE_ENVIRONMENT = {
    # Our records replace Tune's logs and snapshots, and Ctrl-C need not wait for either.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    # Without this, Tune keeps one trial pending and the autoscaler sees no demand.
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "1",
}


class Executor:
    def __init__(
        self,
        scheduler: Scheduler,
        capacity: Capacity,
        asked: SweepSettings,
        watch: Watch,
        experiment: bytes,
        shipment: Shipment | None,
    ) -> None:
        self.scheduler, self.capacity = scheduler, capacity
        self.asked, self.timeout, self.watch = asked, asked.trial_timeout, watch
        self.experiment, self.shipment = ray.put(experiment), shipment
        self._quiet_until = self._idle_until = time.monotonic() + QUIET_SECONDS
        # A search over priors has one for each trial, so only the recent ones stay in memory.
        self._prepared = functools.lru_cache(maxsize=128)(self._put_prepared)
        self.jobs: dict[str, Job] = {}
        self.started: dict[str, float] = {}
        self.error: UserError | None = None
        self.said: set[str] = set()

    def run(self) -> None:
        with environment(TUNE_ENVIRONMENT), tempfile.TemporaryDirectory() as scratch:
            tune.Tuner(
                tune.with_resources(Worker, {"cpu": 1, "gpu": self.capacity.gpus_per_trial}),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(self),
                    scheduler=_Queue(self),
                    num_samples=-1,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: "trial",
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_Listener(self)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()

    def assignment(self, trial_id: str) -> Assignment | None:
        # A few more than fit: Tune reuses an actor only if a trial is waiting for it.
        slots = self.capacity.slots()
        job = self.scheduler.next_job() if len(self.jobs) <= slots + slots // 4 else None
        if job is None:
            return None
        self.jobs[trial_id] = job
        prepared = self._prepared(job.preparation) if job.preparation else None
        stored = read_checkpoint(self.scheduler.folder.checkpoint_path(job.key), say)
        return Assignment(
            job,
            self.experiment,
            prepared,
            self.capacity.gpus_per_trial > 0,
            self.timeout,
            ray.put(stored) if stored else None,
            self.asked.checkpoint_seconds,
            self.shipment,
        )

    def report_if_idle(self) -> None:
        """Tune's own warning is muted, and would not say why."""
        if self.started or not self.jobs:
            self._idle_until = time.monotonic() + QUIET_SECONDS
        elif self.capacity.is_joined and time.monotonic() > self._idle_until:
            say(
                f"Waiting for a worker with {self.capacity.needs}. The autoscaler reports: "
                f"{autoscaler_report()}. If launches fail, check your cloud's quota; the reason is "
                "in /tmp/ray/session_latest/logs/monitor.log on the head"
            )
            self._idle_until = time.monotonic() + SECONDS_BETWEEN_REPORTS

    def _show(self, job: Job, status: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until, own = time.monotonic() + QUIET_SECONDS, job.setting
            what = own.cell if job.preparation else f"preparing size {own.size}"
            say(f"{what}, seed {own.seed}: {status}")

    def _put_prepared(self, key: str) -> "ray.ObjectRef[Bundle]":
        return ray.put(Bundle.read(self.scheduler.folder.cache_path(key)))

    def receive(self, trial_id: str, message: Message) -> None:
        if message.no_gpu:
            self._report_missing_gpu(message.no_gpu)
        job = self.jobs.get(trial_id)
        if job is None or self.error:
            return
        if message.failure or message.record or message.bundle:
            del self.jobs[trial_id]
            self.started.pop(trial_id, None)
        if message.record:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
        elif message.status:
            self._show(job, message.status)
        try:
            if message.checkpoint:
                self.scheduler.checkpointed(job, message.checkpoint)
            if message.failure:
                self.scheduler.failed(job, message.failure)
            elif message.record or message.bundle:
                self.scheduler.done(job, message.record, message.bundle)
            elif message.points:
                self.watch(job.setting, message.points)
        except UserError as error:  # Tune would wrap it in a traceback if it were raised here.
            self.error = error

    def _report_missing_gpu(self, message: str) -> None:
        advice = "install PyTorch's CUDA build there, or give --gpus-per-trial 0"
        if self.capacity.gpus_were_asked_for:
            self.error = UserError(f"{message}: {advice}")
        elif message not in self.said:
            self.said.add(message)
            say(f"warning: {message}, so its trials run on the CPU: {advice}")

    def lose(self, trial_id: str, cause: str) -> None:
        seconds = time.monotonic() - self.started.get(trial_id, time.monotonic())
        if self.timeout and seconds > self.timeout + GRACE_SECONDS:
            failure = Failure(f"{cause}\nTimeoutError: past --trial-timeout {self.timeout:g}")
        else:
            failure = Failure(f"{cause}\nthe worker's process or node was lost", lost_worker=True)
        self.receive(trial_id, Message(failure=failure))


class _Bridge:
    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self.executor = executor

    def __getstate__(self) -> Json:
        """Tune pickles its plug-ins in order to restore them, which we never do."""
        return {}


class _Searcher(_Bridge, Searcher):
    def suggest(self, trial_id: str) -> Any:
        if self.executor.scheduler.is_finished:
            return Searcher.FINISHED
        assignment = self.executor.assignment(trial_id)
        return assignment and {"assignment": assignment}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The listener hears of it."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""


class _Queue(_Bridge, FIFOScheduler):
    _kept = 0

    def _keep_idle_actors(self, tune_controller: Any) -> None:
        """Tune ends an actor that no trial waits for, and evaluation would wait for new ones.

        It has no public way to say that more trials are coming.
        """
        executor, trials = self.executor, tune_controller.get_trials()
        wanted = min(executor.capacity.slots(), executor.scheduler.evaluations_to_come)
        if trials and wanted != self._kept:
            cache = tune_controller._tune_controller._actor_cache
            cache.increase_max(trials[0].placement_group_factory, by=wanted - self._kept)
            self._kept = wanted

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Give an idle actor the oldest trial that is not already waiting for a new one.

        Tune's own choice is the oldest of all, whose starting actor it then ends. With short
        trials, no new actor would ever get going.
        """
        self._keep_idle_actors(tune_controller)
        pending = [trial for trial in tune_controller.get_trials() if trial.status == "PENDING"]
        starting = max(self.executor.capacity.slots() - len(self.executor.started) - 1, 0)
        return pending[min(starting, len(pending) - 1)] if pending else None


class _Listener(_Bridge, tune.Callback):
    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.executor.started[trial.trial_id] = time.monotonic()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Json, **info: Any
    ) -> None:
        # Taken out, or Tune would keep every model in memory.
        self.executor.receive(trial.trial_id, result.pop("message"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.executor.lose(trial.trial_id, str(trial.get_pickled_error() or ""))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.executor.error:
            raise self.executor.error
        self.executor.report_if_idle()
