"""A task that takes no time, with faults on request, and ways to sweep it."""

import io
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path

from gamrl_ray.options import Tunable, option
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.layout import Layout, Panel, Quantity, Ratio
from gamrl_ray.results.records import example_table
from gamrl_ray.seeding import CPU
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.driver import completed
from gamrl_ray.sweep.jobs import Failure, do_job
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.tasks.base import Outcome, Task

ROOT = Path(__file__).parents[2]
LOSS = Quantity("loss", "loss")


@dataclass(frozen=True)
class Toy(Tunable):
    # A file in the task's `controls` folder with this name, a size and a seed sets off a fault.
    # In the search it hits the default setting alone, so that a hang never fills every slot.
    name: str = "plain"


@dataclass(frozen=True)
class ToyTask(Task):
    """The loss is least at a learning rate of 0.007."""

    name = "toy"
    ALGORITHMS = {name: Toy(name=name) for name in ("plain", "other", "third")}  # noqa: RUF012

    label: str = option("toy", "text of the user's")
    controls: Path | None = option(None, "a folder of faults, and of the log of starts")

    def identity(self):
        return {"label": self.label}

    def default_sizes(self):
        return (1, 2)

    def default_algorithms(self):
        return ("plain",)

    def layout(self):
        ratio = Ratio("loss_over_base", "loss / base", ("plain", "loss"), (None, "base"))
        panel = Panel("loss", f"Loss of {self.label}", "loss", {"base": "base"})
        return Layout(LOSS, True, "size", [ratio], [panel], [LOSS], "plain", [])

    def prepare(self, replicate, device):
        return Bundle({"base": 1 + random.Random(replicate.key("")).random()})

    def run(self, prepared, replicate, algorithm, report, device):
        base = prepared.info["base"]
        loss = base * (1 + math.log(algorithm.lr / 0.007) ** 2 + replicate.seed % 7 / 10)
        loss = math.nan if algorithm.lr > 0.04 else loss
        for step in range(10):
            report({"step": step, "loss": loss + (9 - step) / 100})
        if self.controls and (algorithm.lr == Toy.lr or replicate.phase == "eval"):
            self._obey(self.controls, f"{algorithm.name}-{replicate.size}-{replicate.seed}")
        exhibits = [example_table("Text", ["text"], [[self.label]], is_shareable=True)]
        return Outcome({"loss": loss, "base": base}, None, exhibits)

    @staticmethod
    def _obey(controls, run):
        with (controls / "starts").open("a") as log:
            print(run, file=log)
        if (controls / f"raise-{run}").exists():
            raise RuntimeError("as ordered")
        if (controls / f"spoil-{run}").exists():
            (controls / f"spoil-{run}").rename(controls / f"spoilt-{os.getpid()}")
        if (controls / f"spoilt-{os.getpid()}").exists():
            raise RuntimeError("CUDA error: device-side assert triggered")
        if (controls / f"kill-{run}").exists():
            (controls / f"kill-{run}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        while (controls / f"hang-{run}").exists():
            time.sleep(0.1)


@dataclass
class InProcessWorkers:
    """A stand-in for Ray. Jobs end in random order, and `fails` picks runs that raise."""

    slots: int = 1
    generator: random.Random = field(default_factory=random.Random)
    stop_after: int | None = None
    fails: Callable = field(default=lambda setting: False)
    done: list = field(default_factory=list)

    @contextmanager
    def started(self, experiment, plan, cells):
        self.experiment = experiment
        yield 1

    def run(self, scheduler, watch):
        running = []
        while not scheduler.is_finished and len(self.done) != self.stop_after:
            while len(running) < self.slots and (job := scheduler.next_job()):
                running.append(job)
            job = running.pop(self.generator.randrange(len(running)))
            if job.preparation and self.fails(job.setting):
                scheduler.failed(job, Failure("RuntimeError: as ordered"))
                continue
            prepared = job.preparation and Bundle.read(scheduler.folder.cache_path(job.preparation))
            scheduler.done(job, *do_job(self.experiment, job, prepared, CPU))
            self.done += [job.setting] if job.preparation else []


def sweep_here(
    task, out, slots=1, shuffle=0, stop_after=None, say=print, fails=lambda x: False, **settings
):
    """The product's driver on those workers, without the tables. Returns the settings that ran."""
    workers = InProcessWorkers(slots, random.Random(shuffle), stop_after, fails)
    asked = SweepSettings(**{"out": out, "wandb_mode": "disabled"} | settings)
    with redirect_stderr(io.StringIO()), completed(task, asked, workers, say):
        return workers.done


def outcomes(folder):
    """Every record on disk, less what depends on the clock."""
    records = SweepFolder(folder).records(print)
    return {x.run_id: (x.setting, x.status, *timeless(x)) for x in records}


def results(folder):
    """The same without ids and settings, which differ for a subclass of a task."""
    return sorted(repr(each[1:]) for each in outcomes(folder).values())


def timeless(record):
    metrics, *curve = (each | {"train_seconds": 0} for each in (record.metrics, *record.curve))
    return metrics, curve


def start_sweep(*arguments, prefix=(), task="tests.support.toy:ToyTask", **environment):
    """`gamrl sweep toy` as a process of its own."""
    script = (
        # A shell's background job ignores Ctrl-C, and its children inherit that.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "import sys; from gamrl_ray.cli.main import main; from gamrl_ray.tasks import TASKS; "
        f"TASKS['toy'] = '{task}', ''; sys.exit(main())"
    )
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", script, "sweep", "toy", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def ended(process):
    output, _ = process.communicate(timeout=300)
    return process.returncode, output


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, ended(process)
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
