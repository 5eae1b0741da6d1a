"""What a W&B run holds, as plain data."""

import base64
import re
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache

from gamrl_ray.errors import require
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.storage import Json, digest, from_json, to_json

DEFAULT_PROJECT = "gamrl-ray"


@dataclass(frozen=True)
class RunContents:
    """What a run on the server has, or should have."""

    summary: Json = field(default_factory=dict)
    rows: int = 0
    file_sizes: dict[str, int] = field(default_factory=dict)

    def covers(self, wanted: "RunContents") -> bool:
        return (
            self.summary.get("record") == wanted.summary.get("record")
            and all(safe_name(name) in self.summary for name in wanted.summary)
            and self.rows >= wanted.rows
            and self.file_sizes.items() >= wanted.file_sizes.items()
        )


def split_path(path: str | None) -> tuple[str | None, str | None]:
    """The entity and the project. W&B has its own defaults for either."""
    if path is None:
        return None, None
    names = path.split("/")
    require(len(names) == 2 and all(names), f"{path!r} is not a W&B ENTITY/PROJECT")
    return names[0], names[1]


def pack(content: Json) -> str:
    """As one string, which W&B neither flattens, rounds nor thins out."""
    return base64.b64encode(zlib.compress(to_json(content).encode())).decode()


def unpack(text: str) -> Json:
    return from_json(zlib.decompress(base64.b64decode(text)), "a W&B run")


@cache
def safe_name(metric: str) -> str:
    """A name that W&B can sort and filter by. The hash keeps `ends:a` apart from `ends_a`."""
    if metric.isascii() and metric.isidentifier():
        return metric
    name = "_".join([*re.findall("[A-Za-z0-9]+", metric), digest(metric)[:8]])
    return name if name[0].isalpha() else f"m_{name}"


def logged(metrics: dict[str, float | None]) -> Json:
    """Each value under its own name, and under its safe name."""
    known = {name: value for name, value in metrics.items() if value is not None}
    return known | {safe_name(name): value for name, value in known.items()}


def description(plan: Plan, run_id: str, setting: Setting) -> Json:
    """The arguments of `wandb.init`, but for the id."""
    cell = setting.cell
    flat = {
        name: value
        for name, value in asdict(setting).items()
        if name not in ("params", "code", "axes")
    }
    number = "" if setting.proposal is None else f" #{setting.proposal}"
    return {
        "name": f"{cell}{number} seed {setting.seed}",
        "group": f"{plan.name}/{cell}",
        "job_type": setting.phase,
        "config": sweep_config(plan)
        | flat
        | setting.params
        | setting.axes
        | {"run_id": run_id, "cell": str(cell)},
    }


def tables_description(plan: Plan) -> Json:
    return {
        "name": f"{plan.name} tables",
        "group": plan.name,
        "job_type": "tables",
        "config": sweep_config(plan),
    }


def sweep_config(plan: Plan) -> Json:
    return {
        "sweep": plan.name,
        "task": plan.task,
        "options": plan.options,
        "plan": pack(plan.to_json()),
    }


def summary(record: Record) -> Json:
    return logged(record.metrics) | {
        "status": record.status,
        "seconds": record.seconds,
        "record": pack(record.to_json()),
    }


def ranking_from(runs: Iterable[tuple[Json, Json]], source: str, sweep: str | None) -> Ranking:
    """From the config and summary of each run of a project."""
    ours = [(config, result) for config, result in runs if "plan" in config and "sweep" in config]
    names = sorted({config["sweep"] for config, _ in ours})
    require(names, f"{source} has no runs of a sweep")
    require(
        sweep in names or (sweep is None and len(names) == 1),
        f"choose one of the sweeps in {source} with --sweep: {', '.join(names)}",
    )
    chosen = [(config, result) for config, result in ours if config["sweep"] == (sweep or names[0])]
    records = [
        Record.from_json(unpack(result["record"]), source)
        for _, result in chosen
        if "record" in result
    ]
    # Of two copies of one run, the later in this order counts.
    records.sort(key=lambda record: record.status != "failed")
    packed = {config["plan"] for config, _ in chosen}
    plans = [Plan.from_json(unpack(each), source, records) for each in packed]
    return Ranking(max(plans, key=lambda plan: plan.revision), records)
