"""Figures, each as PNG and PDF bytes that depend on the records alone."""

import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from gamrl_ray.options import Range
from gamrl_ray.report.result_tables import Results
from gamrl_ray.report.statistics import Estimate
from gamrl_ray.report.table import Table, in_words
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.layout import Objective, Quantity
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import FRONTIER, Record
from gamrl_ray.storage import Json

COLOURS = str.split(
    "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #882255 #999933 #332288 #44aa99 "
    "#aa4499 #663300"
)
BANDS = (
    "Thin lines are the evaluation seeds, the thick one is their mean, and the band their range. "
    "A run that has stopped keeps its last value."
)
# Matplotlib refuses a picture past 2¹⁶ pixels.
MOST_INCHES = 500
REFERENCE_STYLES = [("k", ":", ""), ("0.45", "--", "s"), ("0.65", "-.", "^"), ("k", "--", "x")]


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def pictures(ranking: Ranking, results: Results, panels: list[Table], mark: str) -> list[Picture]:
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    drawn = []
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, title, caption, figure in _Painter(ranking, results).figures(panels):
            figure.suptitle(title + mark)
            entries = {
                label: handle
                for axes in figure.axes
                for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
            }
            if entries:
                figure.legend(entries.values(), entries, loc="outside right center", frameon=False)
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=120)
            figure.set_layout_engine("none")
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            drawn.append(Picture(name, title, caption, png.getvalue(), pdf.getvalue()))
    return drawn


def _plain_log(axes: Axes, which: str) -> None:
    """Matplotlib's own labels for a log axis are maths, which is switched off for users' text."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.12g}"))
    axis.set_minor_locator(NullLocator())


def _curve(run: Record, x: str, y: str) -> list[tuple[float, float]]:
    pairs = ((point.get(x), point.get(y)) for point in run.curve)
    return [(a, b) for a, b in pairs if a is not None and b is not None]


def on_one_grid(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """From where all the `[x or y, point]` curves have begun. An ended one keeps its value."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    return grid, np.array([np.interp(grid, x, y) for x, y in curves])


def _arms(each: Estimate) -> list[float]:
    """Of an error bar, down and up."""
    if each.mean is None or each.low is None or each.high is None:
        return [0.0, 0.0]
    return (
        [each.sd] * 2 if each.sd else [max(each.mean - each.low, 0), max(each.high - each.mean, 0)]
    )


def _aim(objective: Objective) -> str:
    return f"{objective.label} ({'lower' if objective.minimise else 'higher'} is better)"


class _Painter:
    def __init__(self, ranking: Ranking, results: Results) -> None:
        self.ranking, self.results = ranking, results
        self.plan, self.layout = ranking.plan, ranking.plan.layout
        names = self.plan.algorithms
        self.colour = {name: COLOURS[place % len(COLOURS)] for place, name in enumerate(names)}

    def figures(self, panels: list[Table]) -> Iterator[tuple[str, str, str, Figure]]:
        is_curve = len(self.plan.sizes) > 1 and not self.plan.grid
        draw = self._against_size if is_curve else self._side_by_side
        for table in panels:
            yield (
                table.name,
                table.title,
                f"The table above, drawn. {self.results.method}",
                draw(table),
            )
        if self.ranking.runs():
            for second in self.plan.objectives[1:2]:
                caption = (
                    f"Each point is a trial: its {_aim(self.plan.objective)} against its "
                    f"{_aim(second)}. The large ones are on their cell's Pareto front."
                )
                yield "front", "The Pareto front", caption, self._front()
            for name in self.plan.searched:
                file = "learning_rate" if name == "lr" else f"slice_{name}"
                caption = (
                    f"Each point is a search run on a tuning seed: its "
                    f"{_aim(self.plan.objective)} against its {name}. "
                    "Other settings vary too. A cross was pruned."
                )
                yield file, f"The search, by {name}", caption, self._slice(name)
        if any(self.results.runs.values()):
            step, events = Quantity("updates", "step"), self.layout.events
            dots = f" Dots are {events.label}." if events else ""
            aim = _aim(self.layout.own_objective)
            caption = f"The winners' {aim} during training. {BANDS}{dots}"
            if trade_off := self.layout.trade_off:
                explained = (
                    "Each point is an evaluation run. The line is the optimum at each β, by "
                    "importance sampling from the run whose samples give it the largest ESS."
                )
                yield (
                    "reward_against_kl",
                    "Reward against KL",
                    explained,
                    self._trade_off(*trade_off),
                )
            yield "curves", "Training", caption, self._curves(step, self.layout.objective, events)
            if self.layout.efficiency:
                cost, gain = self.layout.efficiency
                caption = f"The winners' {gain.label} against their {cost.label} so far. {BANDS}"
                yield "efficiency", "Efficiency", caption, self._curves(cost, gain, None, log=True)

    def _side_by_side(self, table: Table) -> Figure:
        """A panel for each of the table's rows."""
        height = (1.0 + 0.25 * len(table.columns)) * len(table.rows)
        figure = Figure((7.5, min(height + 0.2, MOST_INCHES)), layout="constrained")
        panels = figure.subplots(len(table.rows), sharex=True, squeeze=False)[:, 0]
        for axes, row, condition in zip(panels, table.rows, self.results.conditions, strict=True):
            for (name, label), each in zip(table.columns.items(), row, strict=True):
                if isinstance(each, Estimate) and each.mean is not None:
                    style: Json = {"fmt": "o", "color": self.colour.get(name, "0.45"), "capsize": 2}
                    axes.errorbar(each.mean, label, xerr=np.array([_arms(each)]).T, **style)
            axes.invert_yaxis()
            axes.set_title(in_words(self.plan, condition), fontsize="medium")
        return figure

    def _against_size(self, table: Table) -> Figure:
        figure, sizes = Figure((7.5, 3.8), layout="constrained"), self.plan.sizes
        axes = figure.subplots()
        for place, (name, label) in enumerate(list(table.columns.items())[1:], 1):
            points = [
                (size, each.mean, _arms(each))
                for size, row in zip(sizes, table.rows, strict=True)
                if isinstance(each := row[place], Estimate) and each.mean is not None
            ]
            colour, line, marker = REFERENCE_STYLES[(place - 1) % len(REFERENCE_STYLES)]
            if name in self.colour:
                colour, line, marker = self.colour[name], "-", "o"
            x, y, margin = zip(*points, strict=True)
            marker = marker or ("_" if len(x) == 1 else "")
            style: Json = {"color": colour, "ls": line, "marker": marker}
            axes.errorbar(
                x, y, np.array(margin).T, label=label, markersize=4, capsize=2, lw=1.2, **style
            )
        _plain_log(axes, "x")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.set_xlabel(self.layout.size_label)
        return figure

    def _by_condition(self, x: str, y: str) -> tuple[Figure, list[tuple[Cell, Axes]]]:
        """A panel for each combination of the axes but the algorithm, and each cell's panel."""
        conditions, cells = self.results.conditions, []
        across, down = min(len(conditions), 3), math.ceil(len(conditions) / 3)
        height = min((2.6 + 0.2 * len(self.plan.grid)) * down + 0.6, MOST_INCHES)
        size = (3.4 * across + 2, height) if len(conditions) > 1 else (7.5, 4.2)
        figure = Figure(size, layout="constrained")
        for number, condition in enumerate(conditions, 1):
            axes = figure.add_subplot(down, across, number, xlabel=x, ylabel=y)
            axes.set_title(in_words(self.plan, condition).replace(", ", "\n"), fontsize="medium")
            axes.ticklabel_format(useOffset=False)
            cells += [(cell, axes) for cell in self.plan.cells_at(condition)]
        return figure, cells

    def _front(self) -> Figure:
        """In the first two objectives."""
        first, second, *others = self.plan.objectives
        figure, cells = self._by_condition(second.label, first.label)
        for cell, axes in cells:
            colour, front = self.colour[cell.algorithm], self.ranking.front(cell)
            losses = {n: self.ranking.losses(cell, n) for n in self.ranking.best_first(cell)}
            points = {n: (second.sign * x[1], first.sign * x[0]) for n, x in losses.items()}
            if front:
                axes.plot(*zip(*points.values(), strict=True), ".", color=colour, alpha=0.4)
                # With further objectives, the front is no line in these two.
                style: Json = {"ls": "" if others else "-", "marker": "o", "color": colour}
                line = zip(*(points[number] for number in front), strict=True)
                axes.plot(*line, drawstyle="steps-pre", label=cell.algorithm, **style)
        return figure

    def _trade_off(self, kl: Quantity, reward: Quantity) -> Figure:
        """All values of β share a panel, since they lie on one frontier."""
        figure = Figure((7.5, 4.2), layout="constrained")
        axes, frontiers = figure.add_subplot(xlabel=kl.label, ylabel=reward.label), dict[str, Any]()
        for cell, runs in self.results.runs.items():
            others = str(
                {axis: x for axis, x in cell.options.items() if axis not in ("kl_coef", "policy")}
            )
            for run in (each for each in runs if each.metrics.get(reward.metric) is not None):
                point: Any = run.metrics[kl.metric], run.metrics[reward.metric]
                axes.plot(*point, "o", color=self.colour[cell.algorithm], label=cell.algorithm)
                tables = [x["rows"] for x in run.exhibits if x["title"] == FRONTIER]
                frontiers[others] = max(
                    [frontiers.get(others, []), *tables], key=lambda rows: sum(x[-1] for x in rows)
                )
        for rows in filter(None, frontiers.values()):
            axes.plot(
                [row[1] for row in rows], [row[2] for row in rows], "k-", lw=1, label="optimum"
            )
        return figure

    def _slice(self, name: str) -> Figure:
        """Each search run's objective against one setting."""
        figure, cells = self._by_condition(name, self.plan.objective.label)
        points = [
            (cell, axes, run, values[name])
            for cell, axes in cells
            for run in self.ranking.search_runs(cell)
            if name in (values := self.plan.space(cell).searched(run.setting.params))
        ]
        levels = sorted({value for *_, value in points}, key=lambda x: (isinstance(x, str), x))
        is_range = any(isinstance(x.dimensions.get(name), Range) for x in self.plan.spaces.values())
        for cell, axes in cells:
            for status, marker, suffix in (("ok", "o", ""), ("pruned", "x", ", pruned")):
                own = [
                    (run, x)
                    for each, panel, run, x in points
                    if (each, panel, run.status) == (cell, axes, status)
                ]
                if own:
                    x = [value if is_range else levels.index(value) for _, value in own]
                    y: Any = [self.ranking.score(run) for run, _ in own]
                    colour, label = self.colour[cell.algorithm], cell.algorithm + suffix
                    axes.plot(x, y, marker, color=colour, markersize=4, alpha=0.8, label=label)
        for axes in figure.axes:
            if not is_range:
                axes.set_xticks(range(len(levels)), map(str, levels))
                axes.set_xlim(-0.5, len(levels) - 0.5)
            elif axes.lines and levels[0] > 0:
                _plain_log(axes, "x")
        return figure

    def _curves(
        self, x: Quantity, y: Quantity, events: Quantity | None, log: bool = False
    ) -> Figure:
        figure, cells = self._by_condition(x.label, y.label)
        for cell, axes in cells:
            colour, curves = self.colour[cell.algorithm], []
            for run in self.results.runs[cell]:
                points = [z for z in _curve(run, x.metric, y.metric) if not log or min(z) > 0]
                if points:
                    curves.append(np.array(points).T)
                    axes.plot(*curves[-1], color=colour, lw=0.5, alpha=0.5)
                counted = _curve(run, x.metric, events.metric) if events else []
                increases = {at for (_, before), (at, after) in pairwise(counted) if after > before}
                if marked := [pair for pair in points if pair[0] in increases]:
                    axes.plot(*zip(*marked, strict=True), "o", color=colour, markersize=1.2)
            if curves:
                grid, held = on_one_grid(curves)
                axes.fill_between(grid, held.min(0), held.max(0), color=colour, alpha=0.15, lw=0)
                axes.plot(grid, held.mean(0), color=colour, lw=1.5, label=cell.algorithm)
        for axes in figure.axes:
            if log and axes.lines:
                _plain_log(axes, "x")
                _plain_log(axes, "y")
        return figure
