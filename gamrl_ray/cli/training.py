"""gamrl sweep and gamrl train."""

import json
import pkgutil
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from gamrl_ray.cli.main import choose, find_modules_here
from gamrl_ray.cli.parsing import Parser, add_options, given
from gamrl_ray.console import say
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.tasks import TASKS
from gamrl_ray.tasks.base import Task


def _task_parser(parser: Parser, argv: Sequence[str]) -> tuple[type[Task], Parser]:
    find_modules_here()
    name = choose(parser, "TASK", {name: summary for name, (_, summary) in TASKS.items()}, argv)
    kind: type[Task] = pkgutil.resolve_name(TASKS[name][0])
    epilog = f"Algorithms: {', '.join(kind.ALGORITHMS)}."
    own = Parser(prog=f"{parser.prog} {name}", description=kind.__doc__, epilog=epilog)
    own.usage = "%(prog)s [arguments]"
    add_options(own, "the task", [kind])
    return kind, own


def sweep(parser: Parser, argv: Sequence[str]) -> int:
    kind, parser = _task_parser(parser, argv)
    add_options(parser, "the sweep", [SweepSettings])
    arguments = parser.parse_args(argv[1:])
    task = kind(**given(arguments, kind))
    try:
        from gamrl_ray.sweep.driver import run_sweep

        result = run_sweep(task, **given(arguments, SweepSettings))
    except KeyboardInterrupt:
        say(f"\nStopped, and finished runs are kept. Carry on with: gamrl sweep {shlex.join(argv)}")
        raise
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
    from gamrl_ray.runs.executing import RESULT, run_alone

    kind, parser = _task_parser(parser, argv)
    run = parser.add_argument_group("the run")
    run.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    run.add_argument("--size", type=int, metavar="N", help="the size of the training data")
    run.add_argument("--algorithm", metavar="NAME", help="one of those below")
    run.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    run.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    run.add_argument("--threads", type=int, default=1, metavar="N", help="(default: 1)")
    algorithms = [type(each) for each in kind.ALGORITHMS.values()]
    add_options(parser, "the algorithm, which has its own defaults", algorithms, defaults=False)
    arguments = parser.parse_args(argv[1:])
    task, last_said = kind(**given(arguments, kind)), time.monotonic()
    objective, cautions = task.layout().objective, task.cautions()
    for caution in cautions:
        say(f"warning: {caution}")

    def watch(point: dict[str, float | None]) -> None:
        nonlocal last_said
        if time.monotonic() > last_said + 2:
            last_said = time.monotonic()
            say(f"update {point['step']}: {objective.label} {point[objective.metric] or 0:.5g}")

    names = ("out", "size", "algorithm", "seed", "device", "threads")
    settings = {name: getattr(arguments, name) for name in names} | given(arguments, *algorithms)
    record, _ = run_alone(task, watch=watch, **settings)
    for warning in record.warnings[len(cautions) :]:
        say(f"warning: {warning}")
    if record.status != "ok":
        say(f"The run {record.status}: {record.reason}. Try a lower --lr.")
        return 1
    print(json.dumps(dict(sorted(record.metrics.items())), indent=2))
    say(f"Wrote {arguments.out / RESULT}")
    return 0
