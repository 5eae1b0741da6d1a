"""What a sweep gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from gamrl_ray.console import say
from gamrl_ray.report.search_tables import every_run
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record
from gamrl_ray.sweep.cost import Cost
from gamrl_ray.sweep.studies import Database, open_storage


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    # Every planned run: the search's, and the evaluation runs of each cell's winner.
    records: list[Record]
    # The names of the cells in which no trial ended well.
    cells_without_winner: list[str]
    # Of a dry run, which has no records.
    cost: Cost | None = None

    @property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record.status == "failed"]

    @property
    def runs(self) -> Any:
        """A pandas frame with the rows and columns of runs.csv."""
        import pandas

        table = every_run(SweepFolder(self.folder).ranking(say))
        return pandas.DataFrame(table.rows, columns=list(table.columns))

    @property
    def studies(self) -> dict[str, optuna.Study]:
        """By the name of their cell, such as 500/dpg_off."""
        folder = SweepFolder(self.folder)
        if not folder.optuna_path.exists():
            Database(folder.optuna_path, folder.ranking(say), say)
        storage, names = open_storage(folder.optuna_path), map(str, folder.read_plan().cells)
        return {name: optuna.load_study(study_name=name, storage=storage) for name in names}
