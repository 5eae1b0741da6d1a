"""gamrl sample --prompts: samples for each row of a file."""

import argparse
import json
import sys
from statistics import fmean

from gamrl_ray import progress
from gamrl_ray.cli.using import print_lines
from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.runs.trained import Run
from gamrl_ray.sequences.batch import Prompt
from gamrl_ray.sequences.prompts import Row, read_rows
from gamrl_ray.sequences.readers import Source, format_of
from gamrl_ray.sequences.text import one_line, read_lines
from gamrl_ray.storage import Json

UNSUITED = (
    "prompt",
    "beta",
    "particles",
    "energy",
    "unique",
    "novel",
    "report",
    "canonical",
    "against",
)
# A row's own field gets this before its name, where a sample's has the same.
PREFIX = "row_"


def _rows(run: Run, arguments: argparse.Namespace) -> list[Row]:
    """Unless the flags say otherwise, the file is read as training's was."""
    lm, source = run.language_model.lm, Source(arguments.prompts, arguments.column)
    template = arguments.prompt_template
    if template is None and source.column is None:
        has_columns = format_of(source, read_lines(source.file)) in ("jsonl", "table")
        source = Source(source.file, lm.info.get("column") if has_columns else None)
        template = lm.info.get("prompt_template")
    return read_rows(source, template, lm.fields)


def _with_row(sample: Json, row: Row) -> Json:
    own = sample | {"prompt": row.prompt.text}
    clashing = {name for name, value in row.fields.items() if own.get(name, value) != value}
    return own | {PREFIX * (name in clashing) + name: value for name, value in row.fields.items()}


def sample_rows(run: Run, arguments: argparse.Namespace) -> None:
    for name in UNSUITED:
        require(getattr(arguments, name) in (None, False), f"--{name} does not go with --prompts")
    rows, energy, unmet, served = _rows(run, arguments), _energy(run, arguments), 0, []
    found = run.serve([row.prompt for row in rows], arguments.n, arguments.model, arguments.seed)
    for number, (row, each) in enumerate(zip(rows, found, strict=True), 1):
        if each.batch is None:
            unmet += 1
            say(f"warning: {row.where} has no samples: {each.reason}")
        elif arguments.format == "jsonl":
            samples = run.details(each.batch, each.log_probs, energy)
            print_lines([json.dumps(_with_row(sample, row)) for sample in samples])
        else:
            print_lines([*map(one_line, run.stored.codec.decode(each.batch))])
        sys.stdout.flush()
        served += [(each.draws, each.ess)] * bool(each.draws)
        progress.note(f"sampled {number:,} of {len(rows):,} rows")
    if served:
        draws, sizes = map(fmean, zip(*served, strict=True))
        say(
            f"Every requirement holds. A row took {draws:,.0f} draws with an ESS of "
            f"{sizes:,.1f}, on average; the higher that is, the closer its samples are to p"
        )
    if unmet:
        say(f"warning: {unmet:,} of the {len(rows):,} rows have no samples")


def _energy(run: Run, arguments: argparse.Namespace) -> LogEnergy | None:
    if arguments.format != "jsonl":
        return None
    try:
        return run.given(Prompt("")).target().energy
    except UserError as error:
        say(f"There is no log_energy, since {error}")
        return None
