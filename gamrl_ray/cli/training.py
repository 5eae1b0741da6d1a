"""gamrl sweep and gamrl train."""

import json
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from gamrl_ray.cli.parsing import Parser, add_cell, add_options, cell_in, given
from gamrl_ray.cli.tasks import TaskCommand, task_command
from gamrl_ray.console import say
from gamrl_ray.options import flag
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.user_code.algorithms import resolve
from gamrl_ray.user_code.trust import Trust


def sweep(parser: Parser, argv: Sequence[str]) -> int:
    command = task_command(parser, argv, "--config", "a whole sweep, in YAML; flags override it")
    add_options(command.parser, "the sweep", [SweepSettings])
    arguments = command.parser.parse_args(command.argv)
    task = command.task(arguments)
    try:
        from gamrl_ray.sweep.driver import run_sweep

        result = run_sweep(task, **command.values(arguments, SweepSettings))
    except KeyboardInterrupt:
        say(f"\nStopped, and the work is kept. Carry on with: gamrl sweep {shlex.join(argv)}")
        raise
    if result.cost:
        return 0
    folder = shlex.quote(str(result.folder))
    say(f"Print the tables with: gamrl tables {folder}")
    if result.failed:
        say(
            f"{len(result.failed)} run(s) failed, the first with: {result.failed[0].reason}\n"
            f"See gamrl status {folder}, and run them again with --retry-failed."
        )
    if result.cells_without_winner:
        say(f"No trial ended well in: {', '.join(result.cells_without_winner)}")
    return int(bool(result.failed or result.cells_without_winner))


def train(parser: Parser, argv: Sequence[str]) -> int:
    from gamrl_ray.checkpoints import SECONDS
    from gamrl_ray.runs.folder import RunFolder
    from gamrl_ray.runs.single import run_alone

    command = task_command(parser, argv, "--from", "a sweep, whose winner to run again")
    kind, parser = command.kind, command.parser
    run = parser.add_argument_group("the run")
    run.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    names = dict.fromkeys(["--size", flag(kind.size_name)])
    run.add_argument(*names, dest="size", type=int, metavar="N", help="the task's size")
    add_cell(run)
    run.add_argument("--algorithm", metavar="NAME", help="one of those below, or module:Class")
    run.add_argument(
        "--trust",
        action="extend",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="let --from name its code",
    )
    run.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    run.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    run.add_argument("--threads", type=int, default=1, metavar="N", help="(default: 1)")
    run.add_argument(
        "--checkpoint-seconds",
        type=float,
        default=SECONDS,
        metavar="X",
        help=f"(default: {SECONDS:g})",
    )
    algorithms = [type(each) for each in kind.ALGORITHMS.values()] + _own_algorithm(command)
    add_options(parser, "the algorithm, which has its own defaults", algorithms, defaults=False)
    arguments = parser.parse_args(command.argv)
    task, last_said = command.task(arguments), time.monotonic()
    objective, cautions = task.layout().objective, task.cautions()
    for caution in cautions:
        say(f"warning: {caution}")

    def watch(point: dict[str, float | None]) -> None:
        nonlocal last_said
        if time.monotonic() > last_said + 2:
            last_said = time.monotonic()
            value = point.get(objective.metric)
            say(
                f"update {point['step']}"
                + ("" if value is None else f": {objective.label} {value:.5g}")
            )

    flags = ("out", "size", "algorithm", "seed", "device", "threads", "checkpoint_seconds")
    settings = {name: getattr(arguments, name) for name in flags} | given(arguments, *algorithms)
    if command.sweep is not None:
        # As settings of the run, these override the winner's.
        changed = {k: v for k, v in given(arguments, kind).items() if k in task.settings()}
        settings |= changed | {"from_sweep": command.sweep.path, "trust": arguments.trust}
        settings["cell"] = cell_in(arguments)
    record, _ = run_alone(task, watch=watch, **settings)
    for warning in record.warnings[len(cautions) :]:
        say(f"warning: {warning}")
    if record.status != "ok":
        say(f"The run {record.status}: {record.reason}. Try a lower --lr.")
        return 1
    print(json.dumps(dict(sorted(record.metrics.items())), indent=2))
    say(f"Wrote {RunFolder(arguments.out).result_path}")
    return 0


def _own_algorithm(command: TaskCommand) -> list[type]:
    """The class of the user's algorithm, if the run has one, so that its options become flags."""
    early = Parser(add_help=False)
    early.add_argument("--algorithm")
    early.add_argument(*{"--size", flag(command.kind.size_name)}, dest="size", type=int)
    add_cell(early)
    early.add_argument("--trust", action="extend", nargs="+", default=[])
    found = early.parse_known_args(command.argv)[0]
    name = found.algorithm or ""
    if command.sweep is not None and not name:
        name = (
            command.sweep.ranking(say)
            .best_cells({"size": found.size, **cell_in(found)})[0][0]
            .algorithm
        )
        Trust(found.trust, lambda message: None).admit_settings([name])
    return [type(resolve(name, command.kind.ALGORITHMS)[1])] if ":" in name else []
