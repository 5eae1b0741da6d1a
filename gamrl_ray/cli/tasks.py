"""The task of `gamrl sweep` and `gamrl train`: from the command line, a config or a sweep."""

import argparse
import pkgutil
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from gamrl_ray.cli.main import choose
from gamrl_ray.cli.parsing import Parser, add_options, given
from gamrl_ray.errors import require
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.runs.experiment import HASHED, Experiment, describe
from gamrl_ray.storage import Json
from gamrl_ray.sweep.config import admit_code, parse_config, read_config
from gamrl_ray.sweep.settings import SweepSettings, axes_from_text
from gamrl_ray.tasks import TASKS
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.importing import import_class


@dataclass(frozen=True)
class TaskCommand:
    kind: type[Task]
    parser: Parser
    # What is left to parse.
    argv: Sequence[str]
    # The task's options and the sweep's settings that a file gave.
    stored: Json
    # For --from.
    sweep: SweepFolder | None

    def values(self, arguments: argparse.Namespace, kind: type) -> Json:
        """A flag overrides the file."""
        return given(argparse.Namespace(**self.stored), kind) | given(arguments, kind)

    def task(self, arguments: argparse.Namespace) -> Task:
        options = self.values(arguments, self.kind)
        # An option that is an axis takes its first value, since its default may not suit the rest.
        grid = getattr(arguments, "grid", None) or self.stored.get("grid", ())
        axes = axes_from_text(grid)
        for each in fields(self.kind):
            is_needed = each.default is MISSING and each.default_factory is MISSING
            if each.name in axes and each.name not in options:
                first = {each.name: axes[each.name][:1]}
                options |= parse_config(first, "--grid", self.kind)
            require(
                each.name in options or not is_needed,
                f"{self.parser.prog} needs {each.name.upper()}",
            )
        task = self.kind(**options)
        if self.sweep is not None:
            old, changed = self.sweep.read_plan().options, given(arguments, self.kind)
            for name in Experiment(task).changes_from(old):
                require(
                    name in changed or (changed and name in HASHED),
                    f"{describe(name)} is not what {self.sweep.path} had: give its arguments",
                )
        return task


def task_command(parser: Parser, argv: Sequence[str], file_flag: str, summary: str) -> TaskCommand:
    """With `file_flag`, the task may be left out."""
    early = Parser(prog=parser.prog, add_help=False)
    early.add_argument(file_flag, dest="source", type=Path)
    early.add_argument("--trust", action="extend", nargs="+", default=[])
    found = early.parse_known_args(argv)[0]
    sweep = SweepFolder(found.source) if found.source and file_flag == "--from" else None
    path = sweep.config_path if sweep else found.source
    config = {}
    if path is not None:
        config = _options_in_plan(sweep) if sweep and not path.exists() else read_config(path)
    config.pop("trust", None)
    if sweep:
        config = {k: v for k, v in config.items() if k not in vars(SweepSettings())}
    if config and not (argv and not argv[0].startswith("-")):
        require(config.get("task"), f"{path} names no task: add one, as in `task: motif`")
        name, rest = config["task"][0], argv
        require(
            name in TASKS or ":" in name,
            f"{path}: {name} is none of {', '.join(TASKS)}; a task from Python is run from Python",
        )
    elif argv and ":" in argv[0]:
        name, rest = argv[0], argv[1:]
    else:
        summaries = {name: summary for name, (_, summary) in TASKS.items()}
        parser.description = (
            f"{parser.description} TASK may be module:Class, or come from {file_flag}."
        )
        name, rest = choose(parser, "TASK", summaries, argv), argv[1:]
    if path is not None:
        require(config.get("task", [name]) == [name], f"{path} is of another task than {name}")
        # A task that the command line names is the user's own choice.
        is_named = rest is not argv
        admit_code({k: v for k, v in config.items() if k != "task" or not is_named}, found.trust)
    kind = (
        pkgutil.resolve_name(TASKS[name][0])
        if name in TASKS
        else import_class(name, Task, "a task")
    )
    epilog = f"Algorithms: {', '.join(kind.ALGORITHMS)}, or module:Class."
    own = Parser(prog=f"{parser.prog} {name}", description=kind.__doc__, epilog=epilog)
    own.usage = "%(prog)s [arguments]"
    own.add_argument(
        file_flag, type=Path, metavar="DIR" if file_flag == "--from" else "FILE", help=summary
    )
    add_options(own, "the task", [kind], positionals_required=False)
    config.pop("task", None)
    return TaskCommand(
        kind, own, rest, parse_config(config, path, kind, SweepSettings) if path else {}, sweep
    )


def _options_in_plan(sweep: SweepFolder) -> dict[str, list[str]]:
    """For a sweep that has no config. Its plan has the options, but only hashes of files."""
    plan = sweep.read_plan()
    return {"task": [plan.task]} | {
        name: list(map(str, value if isinstance(value, list) else [value]))
        for name, value in plan.options.items()
        if value is not None and name not in HASHED
    }
