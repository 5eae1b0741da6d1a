"""The terminal's view of a running sweep."""

from types import TracebackType

from rich.console import Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from gamrl_ray.console import errors, say
from gamrl_ray.report.render import for_terminal
from gamrl_ray.report.search_tables import best_so_far
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record


class ProgressView:
    """A live bar and table on a terminal. In a log file, a line at each twentieth."""

    def __init__(self, ranking: Ranking) -> None:
        self.ranking, self.total = ranking, ranking.planned_runs()
        self.done = len(ranking.runs())
        self.bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("runs,"),
            TimeElapsedColumn(),
            TextColumn("gone,"),
            TimeRemainingColumn(),
            TextColumn("left"),
            speed_estimate_period=3600,
        )
        self.row = self.bar.add_task("", total=self.total, completed=self.done)
        self.counts = {cell: self._count(cell) for cell in ranking.plan.cells}
        self.live = Live(
            console=errors, get_renderable=self._view, transient=True, refresh_per_second=1
        )

    def _count(self, cell: Cell) -> int:
        return len(self.ranking.runs(cell))

    def _view(self) -> Group:
        return Group(self.bar, for_terminal(best_so_far(self.ranking)))

    def note(self, record: Record) -> None:
        cell, before = record.setting.cell, self.done
        self.counts[cell] = self._count(cell)
        self.done = sum(self.counts.values())
        if self.ranking.plan.finalists or self.ranking.plan.eval_default:
            self.total = self.ranking.planned_runs()
        self.bar.update(self.row, completed=self.done, total=self.total)
        if not errors.is_terminal and 20 * self.done // self.total > 20 * before // self.total:
            left = self.bar.tasks[0].time_remaining
            say(f"{self.done}/{self.total} runs" + (f", about {left:.0f} s left" if left else ""))

    def __enter__(self) -> "ProgressView":
        if errors.is_terminal:
            self.live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.live.stop()
