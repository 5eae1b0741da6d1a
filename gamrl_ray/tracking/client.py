"""Everything that talks to W&B."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import wandb
from wandb.sdk.wandb_setup import singleton

from gamrl_ray.errors import UserError, require
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.ownership import listed_files
from gamrl_ray.storage import Json
from gamrl_ray.tracking.content import DEFAULT_PROJECT, RunContents, safe_name, split_path

# W&B's own limits are 90 s for a start, and none at all for a finish.
TIMEOUT_SECONDS = 30
# A small request gives up before the tracker does, so that W&B's reason is heard.
SHORT_TIMEOUT_SECONDS = 15
NOT_LOGGED_IN = "not logged in to W&B: run `wandb login`, or set WANDB_API_KEY"


def explain(error: Exception) -> str:
    """The error's own text, in one line and without the API key."""
    text, keys = str(error) or type(error).__name__, [os.environ.get("WANDB_API_KEY")]
    # The error may be that the settings do not load.
    with suppress(wandb.Error, ValueError):
        keys.append(singleton().settings.api_key)
    for key in filter(None, keys):
        text = text.replace(key, "***")
    return " ".join(text.split())


@contextmanager
def _plain_errors(path: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (wandb.Error, ValueError, OSError) as error:
        raise UserError(f"W&B{f', {path}' if path else ''}: {explain(error)}") from None


def settle_mode(asked: str, path: str | None) -> str:
    """Online, offline or disabled. Unless asked for one, follows W&B's settings and the login."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    with _plain_errors(path):
        # Unlike `wandb.setup`, this starts no service, which would write logs.
        settings = singleton().settings
        if asked != "auto":
            settings.update_from_dict({"mode": asked})
        if settings.mode == "disabled":
            return "disabled"
        # W&B checks a project's name as it is set.
        settings.project = split_path(path)[1] or settings.project
        # In an offline mode, W&B says that nobody is logged in.
        online = wandb.login(prompt=False, verify=False)
    require(online or asked != "online", NOT_LOGGED_IN)
    return "online" if online else "offline"


def files_in(folder: Path) -> list[Path]:
    """Less the empty ones, whose arrival a size cannot show."""
    return [path for path in listed_files(folder) if path.stat().st_size]


def _is_retried(status: int) -> bool:
    """The client logs these too, and then sends the request again."""
    return status in (408, 429) or status >= 500


class Logger:
    def __init__(self, directory: Path, online: bool, path: str | None) -> None:
        entity, project = split_path(path)
        defaults = wandb.setup().settings
        entity, project = entity or defaults.entity, project or defaults.project or DEFAULT_PROJECT
        self.online, self._path = online, f"{entity}/{project}" if entity else project
        self.place = f"{self._path} at {urlsplit(defaults.base_url).hostname}"
        self._arguments: Json = {"entity": entity, "project": project, "dir": directory}
        self._arguments |= {"mode": "online", "resume": "allow"} if online else {"mode": "offline"}
        self._settings = wandb.Settings(
            init_timeout=SHORT_TIMEOUT_SECONDS,
            finish_timeout=TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            console="off",
            host="",
            program="gamrl",
            symlink=False,
            disable_git=True,
            # The system monitor would describe this process, and it probes metadata addresses.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )

    def start(self, description: Json) -> wandb.Run:
        arguments = self._arguments | description
        run = wandb.init(
            **arguments, reinit="create_new", allow_val_change=True, settings=self._settings
        )
        run.define_metric("*", step_metric="step")
        return run

    def log_files(self, description: Json, folder: Path) -> None:
        run = self.start(description)
        for path in files_in(folder):
            run.save(path, base_path=folder.parent, policy="now", glob=False)
        figures = {
            f"figures/{x.stem}": wandb.Image(str(x)) for x in files_in(folder) if x.suffix == ".png"
        }
        run.log(figures | {"report": wandb.Html((folder / "report.html").read_text("utf-8"))})
        self.finish(run)

    def finish(self, run: wandb.Run, failed: bool = False) -> None:
        log = Path(run.settings.log_internal)
        run.finish(exit_code=int(failed))
        # After a refused upload `finish` returns quietly, and only the run's log tells of it.
        if self.online and log.exists():
            for line in log.read_text("utf-8", "replace").splitlines():
                if '"ERROR","msg":"api: HTTP error"' in line and "/graphql" not in line:
                    entry = json.loads(line)
                    if not _is_retried(entry["status"]):
                        raise OSError(f"HTTP {entry['status']} for {urlsplit(entry['url']).path}")

    def runs_on_server(self, sweep: str) -> Iterator[tuple[str, RunContents]]:
        """The sweep's runs on the server, with their ids."""
        api = wandb.Api(timeout=SHORT_TIMEOUT_SECONDS)
        try:
            for run in api.runs(self._path, {"config.sweep": sweep}, lazy=False):
                files = run.files(per_page=500) if run.job_type == "tables" else []
                sizes = {file.name: file.size for file in files}
                yield run.id, RunContents(run.summary_metrics, run.history_line_count or 0, sizes)
        except ValueError as error:
            # A project comes to be with its first run.
            if "Could not find project" not in str(error):
                raise


def fetch_runs(path: str) -> list[tuple[Json, Json]]:
    """Each run's config and summary."""
    settle_mode("online", path)
    with _plain_errors(path):
        runs = wandb.Api(timeout=TIMEOUT_SECONDS).runs(path, per_page=100, lazy=False)
        return [(dict(run.config), dict(run.summary_metrics)) for run in runs]


def workspace(path: str, task: str, layout: Layout, searched: list[str]) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    size = panels.Config("size")
    objective = panels.SummaryMetric(safe_name(layout.objective.metric))
    results: list[Any] = []
    for panel in layout.panels:
        metric = panels.SummaryMetric(safe_name(panel.metric))
        results.append(
            panels.ScatterPlot(title=f"{panel.title} by size", x=size, y=metric, log_x=True)
        )
        title = f"{panel.title} by size and algorithm"
        results.append(panels.BarPlot(title=title, metrics=[metric], groupby=panels.Config("cell")))
    axes = [
        panels.ParallelCoordinatesPlotColumn(metric=panels.Config(name), log=name in ("size", "lr"))
        for name in ("size", "algorithm", *searched)
    ] + [panels.ParallelCoordinatesPlotColumn(metric=objective)]
    curves = [
        panels.LinePlot(title=each.label, x="step", y=[safe_name(each.metric)])
        for each in (layout.objective, *layout.curves)
    ]
    sections = {
        "Results": results,
        "Search": [panels.ParallelCoordinatesPlot(columns=axes)],
        "Training": curves,
    }
    entity, project = split_path(path)
    return spaces.Workspace(
        name=f"gamrl {task}",
        entity=entity,
        project=project,
        sections=[spaces.Section(name=k, panels=v, is_open=True) for k, v in sections.items()],
        runset_settings=spaces.RunsetSettings(
            groupby=[spaces.Config("phase"), spaces.Config("cell")]
        ),
    )


def save_workspace(path: str, task: str, layout: Layout, searched: list[str]) -> str:
    """Returns its address."""
    settle_mode("online", path)
    with _plain_errors(path):
        return str(workspace(path, task, layout, searched).save().url)
