"""Finding a stored run, alone or as a sweep's winner, and opening it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import Description
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import register_network
from gamrl_ray.results.cells import ALGORITHM, SIZE
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import folder_at
from gamrl_ray.results.records import Record
from gamrl_ray.runs.folder import RunFolder
from gamrl_ray.runs.trained import Run
from gamrl_ray.storage import validated
from gamrl_ray.user_code.trust import Trust


def load_run(
    path: str | Path,
    size: int | None = None,
    algorithm: str | None = None,
    variant: str | None = None,
    device: str = "auto",
    trust: Collection[str] = (),
    network: type[Network] | None = None,
    model_cache: str | Path | None = None,
    cell: Mapping[str, Any] | None = None,
) -> Run:
    """A run that `train` wrote, or a sweep's winner on its first evaluation seed.

    A sweep's default is its largest size, and there the algorithm that the search scored best.
    `cell` gives values on the axes of its grid, which by default are the first.
    `trust` names modules whose code the run may call, though you have never named it.
    `network` is the run's class, if only a script or a notebook defines it.
    """
    folder = folder_at(path)
    path = folder.path
    if folder.plan_path.exists():
        record = _winning_run(folder, {SIZE: size, ALGORITHM: algorithm, **(cell or {})}, variant)
        files = folder.model_files(record.run_id)
    else:
        single = RunFolder(path)
        require(single.result_path.is_file(), f"{path} holds neither a run nor a sweep")
        record, files = Record.read(single.result_path), single.model
        setting = record.setting
        require(not cell, f"{path} holds one run, and has no cells to choose from")
        asked = [(size, setting.size), (algorithm, setting.algorithm), (variant, setting.variant)]
        for wanted, found in asked:
            require(wanted in (None, found), f"{path} holds one run, with {found} and not {wanted}")
    if record.status != "ok":
        return Run(record, None, device)
    if network is not None:
        register_network(network)
    bundle = files.read(record)
    if bundle.info.get("kind") == "sequences":
        validated(Description, bundle.info, files.shared)
    return Run(record, bundle, device, Trust(trust), model_cache)


def _winning_run(folder: SweepFolder, values: Mapping[str, Any], variant: str | None) -> Record:
    ranking = folder.ranking(lambda message: None)
    runs = [
        run
        for cell, _ in ranking.best_cells(values)
        for run in ranking.evaluation_runs(cell)
        if run.status == "ok" and variant in (None, run.setting.variant)
    ]
    cells = ", ".join(map(str, ranking.plan.cells))
    require(runs, f"{folder.path} has no such evaluated winner; its cells are {cells}")
    return runs[0]
