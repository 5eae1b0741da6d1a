"""The Ray Tune actor, which runs one job after another."""

import faulthandler
import functools
import os
import pickle
import platform
import queue
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import ray
from ray import tune

from gamrl_ray import progress
from gamrl_ray.checkpoints import Checkpoints, checkpointing
from gamrl_ray.errors import OutOfMemoryError, UserError
from gamrl_ray.models.devices import choose_device, run_conditions
from gamrl_ray.results.records import Record
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.sweep.jobs import Failure, Job, do_job
from gamrl_ray.sweep.on_ray.shipping import Shipment

REPORT_SECONDS = 1.0
# How long past its timeout a trial may hold the interpreter's lock before its process is ended.
GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Assignment:
    job: Job
    experiment: "ray.ObjectRef[bytes]"
    prepared: "ray.ObjectRef[Bundle] | None"
    gpu: bool
    timeout: float | None
    checkpoint: "ray.ObjectRef[Bundle] | None"
    checkpoint_seconds: float
    shipment: Shipment | None


@dataclass
class Message:
    """What a job has to tell the driver: new points of its curve and, at last, how it ended."""

    points: list[dict[str, float | None]] = field(default_factory=list)
    record: Record | None = None
    bundle: Bundle | None = None
    failure: Failure | None = None
    checkpoint: Bundle | None = None
    # What it is busy with.
    status: str | None = None
    # Set where the job has a share of a GPU that PyTorch cannot see.
    no_gpu: str | None = None


@functools.lru_cache(maxsize=1)
def _fetch_experiment(reference: "ray.ObjectRef[bytes]") -> Experiment:
    experiment: Experiment = pickle.loads(ray.get(reference))
    return experiment


class _Work:
    """A job under way."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.started, self.ended = assignment, time.monotonic(), threading.Event()
        self.curve: list[dict[str, float | None]] = []
        self.outcome, self.points_sent = Message(), 0
        self.no_gpu: str | None = None
        self.spoils_process = False
        # Only the latest of each is worth sending.
        self.checkpoints, self.statuses = deque[Bundle](maxlen=1), deque[str](maxlen=1)

    def run(self) -> None:
        try:
            stored = ray.get(self.assignment.checkpoint) if self.assignment.checkpoint else None
            job = Checkpoints(self.checkpoints.append, stored, self.assignment.checkpoint_seconds)
            with run_conditions(), checkpointing(job), progress.showing(self.statuses.append):
                self.outcome = self._outcome()
        except BaseException as error:
            # Other trials share the memory, so a lack of it may pass.
            is_bad_input = isinstance(error, UserError) and not isinstance(error, OutOfMemoryError)
            report = traceback.format_exc()
            self.outcome = Message(failure=Failure(report, permanent=is_bad_input))
            # After an illegal access or a device-side assert, every CUDA call of a process fails.
            self.spoils_process = "CUDA error" in report or (
                self.assignment.gpu and not is_bad_input
            )
        self.ended.set()

    def _outcome(self) -> Message:
        assignment, experiment = self.assignment, _fetch_experiment(self.assignment.experiment)
        if assignment.shipment:
            assignment.shipment.receive()
        device = choose_device("auto" if assignment.gpu else "cpu")
        if assignment.gpu and device.type == "cpu":
            where = f"PyTorch {version('torch')} on {platform.node()}"
            self.no_gpu = f"Ray reserved a GPU, but {where} finds none"
        prepared = ray.get(assignment.prepared) if assignment.prepared else None
        record, bundle = do_job(experiment, assignment.job, prepared, device, self._watch)
        return Message(record=record, bundle=bundle)

    def _watch(self, point: dict[str, float | None]) -> None:
        self.curve.append(point)
        progress.note(f"update {point.get('step')}")


class _Runner(threading.Thread):
    """Runs the jobs, which leaves the actor free to report and to keep time.

    One thread serves them all, since each new one would get a heap that glibc never gives back.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.inbox: queue.SimpleQueue[_Work] = queue.SimpleQueue()

    def run(self) -> None:
        while True:
            self.inbox.get().run()

    def hang(self, timeout: float | None) -> Failure:
        stack = traceback.format_stack(sys._current_frames().get(self.ident or 0))
        return Failure(f"{''.join(stack)}TimeoutError: past --trial-timeout {timeout:g}")


class Worker(tune.Trainable):
    def setup(self, config: Json) -> None:
        # A local Ray runs with a private home folder, which users' code must not see.
        os.environ["HOME"] = os.environ.get("GAMRL_USER_HOME", os.environ.get("HOME", ""))
        os.chdir(os.environ.get("GAMRL_USER_FOLDER", "."))
        self.work: _Work | None = None
        self.must_end, self.runner = False, _Runner()
        self.runner.start()

    def reset_config(self, new_config: Json) -> bool:
        self.work = None
        return True

    def step(self) -> dict[str, Any]:
        if self.must_end:
            os._exit(1)
        assignment: Assignment = self.config["assignment"]
        if self.work is None:
            if assignment.timeout:
                faulthandler.dump_traceback_later(assignment.timeout + GRACE_SECONDS, exit=True)
            self.work = _Work(assignment)
            self.runner.inbox.put(self.work)
        work = self.work
        if work.ended.wait(REPORT_SECONDS):
            faulthandler.cancel_dump_traceback_later()
            # Tune reuses an actor whose trial is done, so a spoilt one ends at its next step.
            self.must_end = work.spoils_process
            return {"message": replace(work.outcome, no_gpu=work.no_gpu), "done": not self.must_end}
        self.must_end = bool(
            assignment.timeout and time.monotonic() - work.started > assignment.timeout
        )
        points = work.curve[work.points_sent :]
        work.points_sent += len(points)
        failure = self.runner.hang(assignment.timeout) if self.must_end else None
        message = Message(points, failure=failure, no_gpu=work.no_gpu)
        message.checkpoint = work.checkpoints.pop() if work.checkpoints else None
        message.status = work.statuses.pop() if work.statuses else None
        return {"message": message}
