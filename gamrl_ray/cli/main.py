"""The entry point. A command's module is imported only when it runs."""

import argparse
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from gamrl_ray import progress
from gamrl_ray.cli.parsing import Parser
from gamrl_ray.console import say, terminating_like_ctrl_c
from gamrl_ray.errors import UserError

COMMANDS = {
    "sweep": ("training:sweep", "search a task's settings on Ray, or carry on a search"),
    "train": ("training:train", "train one setting, without Ray"),
    "status": ("reporting:status", "show a sweep's progress, winners and failures"),
    "tables": ("reporting:tables", "write and print a sweep's tables, figures and page"),
    "sample": ("sampling:sample", "print samples of a trained model"),
    "score": ("using:score", "print the log-probability of each sequence in a file"),
    "translate": ("using:translate", "translate a file with a model of the bleu task"),
    "check": ("using:check", "compare an algorithm or a network of yours with enumeration"),
    "inspect": ("using:inspect", "show what is read from a data file"),
    "upload": ("reporting:upload", "send W&B the runs that it lacks"),
    "dashboard": ("reporting:dashboard", "create a W&B workspace for a task's sweeps"),
}


def choose(parser: Parser, name: str, summaries: dict[str, str], argv: Sequence[str]) -> str:
    """Parse the first argument alone, with the choices listed under --help."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    listing = "\n".join(f"  {choice:<11}{summary}" for choice, summary in summaries.items())
    parser.epilog = f"{name.lower()}s:\n{listing}\n\nSee also: {parser.prog} {name} --help"
    parser.add_argument("choice", metavar=name, choices=summaries, help="one of those below")
    return str(parser.parse_args(argv[:1]).choice)


def find_modules_here(unless_in: Path | None = None) -> None:
    """As under `python -m`, a module:function may lie in the current folder.

    Inside a downloaded run, though, any file could pose as a package that a library looks for.
    """
    folder = unless_in and unless_in.expanduser().resolve()
    is_stored = folder and any((folder / x).exists() for x in ("sweep.json", "result.json"))
    if not (folder and is_stored and Path.cwd().is_relative_to(folder)):
        sys.path.append(str(Path.cwd()))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if runs failed, 2 for bad input, or 130 after Ctrl-C or SIGTERM."""
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="gamrl", description="Train samplers of sequence energy-based models.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # like the files that we read
    try:
        name = choose(parser, "COMMAND", {k: summary for k, (_, summary) in COMMANDS.items()}, argv)
        function, summary = COMMANDS[name]
        command = pkgutil.resolve_name(f"gamrl_ray.cli.{function}")
        description = f"{summary[0].upper()}{summary[1:]}."
        with terminating_like_ctrl_c(), progress.showing():
            return int(
                command(Parser(prog=f"gamrl {name}", description=description), argv[1:]) or 0
            )
    except UserError as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `gamrl sample | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
