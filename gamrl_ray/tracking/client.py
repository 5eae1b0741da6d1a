"""Everything that talks to W&B."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from gamrl_ray.errors import UserError, require
from gamrl_ray.layout import Layout
from gamrl_ray.storage import Json
from gamrl_ray.tracking.content import DEFAULT_PROJECT, split_path

# W&B's own limits are 90 s for a start, and none at all for a finish.
TIMEOUT_SECONDS = 30
NOT_LOGGED_IN = "not logged in to W&B: run `wandb login`, or set WANDB_API_KEY"


def is_logged_in() -> bool:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise UserError(f"W&B: {error}") from None


class Logger:
    def __init__(self, directory: Path, online: bool, path: str | None) -> None:
        entity, project = split_path(path)
        defaults = wandb.setup().settings
        entity, project = entity or defaults.entity, project or defaults.project or DEFAULT_PROJECT
        self.destination = f"{defaults.base_url} {entity}/{project}" if online else "offline"
        self._arguments: Json = {"entity": entity, "project": project, "dir": directory}
        self._arguments |= {"mode": "online", "resume": "allow"} if online else {"mode": "offline"}
        self._settings = wandb.Settings(
            init_timeout=TIMEOUT_SECONDS,
            finish_timeout=TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            console="off",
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
        for path in sorted(folder.iterdir()):
            run.save(path, base_path=folder.parent, policy="now", glob=False)
        figures = {f"figures/{x.stem}": wandb.Image(str(x)) for x in sorted(folder.glob("*.png"))}
        run.log(figures | {"report": wandb.Html((folder / "report.html").read_text("utf-8"))})
        run.finish()


@contextmanager
def _plain_errors(path: str) -> Iterator[None]:
    split_path(path)
    require(is_logged_in(), NOT_LOGGED_IN)
    try:
        yield
    except UserError:
        raise
    except (wandb.Error, ValueError, OSError) as error:
        raise UserError(f"W&B, {path}: {' '.join(str(error).split())}") from None


def fetch_runs(path: str) -> list[tuple[Json, Json]]:
    """Each run's config and summary."""
    with _plain_errors(path):
        runs = wandb.Api(timeout=TIMEOUT_SECONDS).runs(path, per_page=100, lazy=False)
        return [(dict(run.config), dict(run.summary_metrics)) for run in runs]


def workspace(path: str, task: str, layout: Layout, searched: list[str]) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    size, objective = panels.Config("size"), panels.SummaryMetric(layout.objective.metric)
    results: list[Any] = []
    for panel in layout.panels:
        metric = panels.SummaryMetric(panel.metric)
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
        panels.LinePlot(title=each.label, x="step", y=[each.metric])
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
    with _plain_errors(path):
        return str(workspace(path, task, layout, searched).save().url)
