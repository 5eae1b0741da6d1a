"""The entry point. A command's module is imported only when it runs."""

import argparse
import errno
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
    "export": ("using:export", "write a fine-tuned language model for transformers or peft"),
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


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: object) -> None:
        from importlib.metadata import version  # here, since it would slow every command's start

        print(f"gamrl-ray {version('gamrl-ray')}")
        parser.exit()


def _find_modules_here() -> None:
    """As under `python -m`, the user's modules may lie in the current folder."""
    from gamrl_ray.user_code.importing import is_in_foreign_folder

    here = str(Path.cwd())
    if is_in_foreign_folder():
        sys.path[:] = [each for each in sys.path if each not in ("", here)]
    elif here not in sys.path:
        sys.path.append(here)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if runs failed, 2 for bad input, or 130 after Ctrl-C or SIGTERM."""
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="gamrl", description="Train samplers of sequence energy-based models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # like the files that we read
    try:
        name = choose(parser, "COMMAND", {k: summary for k, (_, summary) in COMMANDS.items()}, argv)
        function, summary = COMMANDS[name]
        _find_modules_here()
        command = pkgutil.resolve_name(f"gamrl_ray.cli.{function}")
        description = f"{summary[0].upper()}{summary[1:]}."
        with terminating_like_ctrl_c(), progress.showing():
            status = command(Parser(prog=f"gamrl {name}", description=description), argv[1:])
        sys.stdout.flush()
        return int(status or 0)
    except UserError as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and print a traceback
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as in `gamrl sample | head`
            return 0
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        say(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
        return 2
