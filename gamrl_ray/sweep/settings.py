"""A sweep's own arguments. This module is light, so that --help is quick."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gamrl_ray.errors import require
from gamrl_ray.options import Choice, Range, check_options, option
from gamrl_ray.results.plan import FIRST_TUNING_SEED

TRIALS_A_CELL, TUNING_SEEDS, EVAL_SEEDS, GPU_SHARE = 20, 1, 5, 0.25
FINALIST_SEEDS = 2
RESULTS = Path("results")


@dataclass(frozen=True)
class SweepSettings:
    """A setting that is left out keeps the value that the folder's sweep has."""

    num_samples: int | None = option(
        None, f"trials in all; {TRIALS_A_CELL} a cell by default", least=1
    )
    sizes: tuple[int, ...] = option((), "the task's sizes, such as those of its data", least=1)
    # From Python, also classes and instances.
    algorithms: tuple[str, ...] = option((), "the algorithms to compare: names, or module:Class")
    tuning_seeds: int | None = option(
        None, f"seeds that the search sees; {TUNING_SEEDS} by default", least=1, most=1000
    )
    eval_seeds: int | None = option(
        None, f"other seeds, which the tables use; {EVAL_SEEDS} by default", least=1
    )
    out: Path | None = option(None, "the sweep's folder; results/TASK by default")
    search_batch: int | None = option(
        None, "a cell's trials that run at once; by default enough to fill the cluster", least=1
    )
    address: str | None = option(
        None, "HOST:PORT of a Ray cluster, or local; by default this machine's cluster, if any"
    )
    gpus_per_trial: float | None = option(
        None, f"a share of one GPU; by default {GPU_SHARE}, or what a large model needs", least=0
    )
    trial_timeout: float | None = option(None, "seconds after which a trial is stopped", least=0.1)
    retries: int = option(2, "further attempts at a trial that raises or times out", least=0)
    dry_run: bool = option(
        False, "print the sweep's size and what it would cost, and store nothing"
    )
    retry_failed: bool = option(False, "run again what is recorded as failed")
    wandb: str | None = option(None, "log online to this W&B ENTITY/PROJECT")
    wandb_mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto", "auto is online if you have logged in or give --wandb"
    )

    # From Python, these three may be dictionaries.
    grid: tuple[str, ...] = option((), "an axis, as in policy=copy,twisted; each cell is searched")
    search: tuple[str, ...] = option((), "as in lr=1e-4..1e-2, batch_size=32,64 or dpg_off.lr=...")
    fix: tuple[str, ...] = option((), "as in swap_test=kl, or dpg_off.lr=0.01 for one algorithm")
    objective: tuple[str, ...] = option(
        (), "what to search on, as in kl; with two, as in kl,cpu_seconds, their trade-off"
    )
    sampler: Literal["tpe", "gp", "random", "qmc", "grid"] | None = option(None, "tpe by default")
    search_seed: int | None = option(None, "seeds the sampler; 0 by default", least=0)
    finalists: int | None = option(
        None, "a cell's best trials to run again before choosing", least=0
    )
    finalist_seeds: int | None = option(
        None, f"further tuning seeds for those; {FINALIST_SEEDS} by default", least=1, most=1000
    )
    eval_default: bool = option(
        False, "also evaluate the default setting, to see what tuning gained"
    )
    trust: tuple[str, ...] = option((), "modules whose code the folder or the config may name")
    mirror: str | None = option(None, "keep a copy of the folder there, as in s3://BUCKET/NAME")
    nodes: int | None = option(None, "wait for this many nodes before starting", least=1)
    checkpoint_seconds: float = option(30.0, "between a trial's checkpoints, at least", least=0)

    def __post_init__(self) -> None:
        for name in ("grid", "search", "fix"):
            if isinstance(given := getattr(self, name), Mapping):
                spelled = axis_as_text if name == "grid" else as_text
                object.__setattr__(self, name, [f"{k}={spelled(v)}" for k, v in given.items()])
        if isinstance(self.objective, str):
            object.__setattr__(self, "objective", (self.objective,))
        check_options(self)
        gpus = self.gpus_per_trial or 0
        require(
            gpus == 0 or 0.001 <= gpus <= 1,
            f"--gpus-per-trial must be 0, or from 0.001 to 1 (a trial uses one GPU), not {gpus:g}",
        )
        require(
            (self.eval_seeds or 0) <= FIRST_TUNING_SEED,
            f"--eval-seeds {self.eval_seeds} is past the limit of {FIRST_TUNING_SEED}",
        )


def as_text(value: object) -> str:
    """A range, a list of choices or one value, as the command line spells it."""
    require(
        not isinstance(value, tuple), f"{value} could be a range or a choice: give 'A..B' or a list"
    )
    if isinstance(value, Range):
        return f"{value.low}..{value.high}"
    values = value.values if isinstance(value, Choice) else value
    return ",".join(map(str, values)) if isinstance(values, list | tuple) else str(value)


def axis_as_text(values: object) -> str:
    """A comma inside a value gets a backslash before it."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return str(values)
    return ",".join(str(each).replace(",", r"\,") for each in values)


def split_at_commas(text: str) -> list[str]:
    """But not at one that has a backslash before it."""
    return [each.replace(r"\,", ",").strip() for each in re.split(r"(?<!\\),", text)]


def axes_from_text(requests: Iterable[str]) -> dict[str, list[str]]:
    """From each NAME=A,B,C."""
    axes: dict[str, list[str]] = {}
    for request in requests:
        name, _, text = request.partition("=")
        values = split_at_commas(text)
        require(name.strip() and all(values), f"--grid {request!r} is not NAME=A,B,C")
        axes.setdefault(name.strip().replace("-", "_"), []).extend(values)
    return axes
