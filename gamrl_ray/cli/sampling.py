"""gamrl sample."""

import argparse
import json
from collections.abc import Sequence

from gamrl_ray.cli.parsing import Parser
from gamrl_ray.cli.rows import sample_rows
from gamrl_ray.cli.using import add_run, load, print_lines
from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.runs.filtering import SampleFilter
from gamrl_ray.runs.trained import Run
from gamrl_ray.seeding import derive_seed
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.text import one_line
from gamrl_ray.user_code.importing import import_function

# Filtering gives up after this many draws for each sample that was asked for.
MOST_DRAWS_A_SAMPLE = 50


def _arguments(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    add_run(parser, model=None)
    parser.add_argument("-n", type=int, default=10, metavar="N", help="how many (default: 10)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--format", choices=["text", "jsonl"], default="text")
    rows = parser.add_argument_group("for each row of a file, with a language model")
    rows.add_argument("--prompts", metavar="FILE", help="N samples for each, in the file's order")
    rows.add_argument("--prompt-template", metavar="TEXT", help="(default: training's)")
    closer = parser.add_argument_group("sampling the target in a way of your own")
    method = closer.add_mutually_exclusive_group()
    method.add_argument(
        "--beta", type=float, metavar="X", help="keep x with chance p(x) / (β π(x))"
    )
    method.add_argument("--particles", type=int, metavar="K", help="SMC, with K particles a sample")
    closer.add_argument("--energy", metavar="MODULE:FUNCTION", help="an energy of your own")
    sample_filter = parser.add_argument_group("filtering, which draws until N are left")
    sample_filter.add_argument("--unique", action="store_true", help="drop repeats")
    sample_filter.add_argument("--novel", action="store_true", help="drop what the data file has")
    sample_filter.add_argument(
        "--report", action="store_true", help="give the figures, and drop nothing"
    )
    sample_filter.add_argument(
        "--canonical", metavar="MODULE:FUNCTION", help="compare by this form"
    )
    sample_filter.add_argument("--against", metavar="FILE", help="judge novelty by this file")
    sample_filter.add_argument("--column", metavar="NAME", help="of that file, or of --prompts")
    return parser.parse_args(argv)


def sample(parser: Parser, argv: Sequence[str]) -> None:
    arguments = _arguments(parser, argv)
    run, n = load(arguments), arguments.n
    require(n >= 0, f"the number of samples must be at least 0, not {n}")
    if arguments.prompts:
        sample_rows(run, arguments)
        return
    require(arguments.prompt_template is None, "--prompt-template goes with --prompts")
    function = import_function(arguments.energy) if arguments.energy else None
    sample_filter, printed, wanted, seed = _filter_of(run, arguments), 0, n, arguments.seed
    sampler = _sampler(run, arguments, function)
    energy = _energy_to_print(run, function) if arguments.format == "jsonl" else None
    while True:
        batches = (
            run.draw(sampler, wanted, seed)
            if sampler
            else [_by_smc(run, arguments, wanted, seed, function)]
        )
        for batch in batches:
            if sample_filter:
                batch = sample_filter.kept(batch, run.stored.codec.decode(batch), n - printed)
            _print(run, arguments, batch, sampler, energy)
            if (printed := printed + len(batch)) == n:
                break
        left = MOST_DRAWS_A_SAMPLE * n - sample_filter.counts["drawn"] if sample_filter else 0
        if not sample_filter or printed == n or left <= 0:
            break
        wanted = min(left, (n - printed + 2) * (sample_filter.counts["drawn"] + 1) // (printed + 1))
        seed = derive_seed(seed, "more samples")
    if sample_filter:
        _report(run, sample_filter, printed, n)


def _filter_of(run: Run, arguments: argparse.Namespace) -> SampleFilter | None:
    require(arguments.against or not arguments.column, "--column goes with --against or --prompts")
    if not any(map(vars(arguments).get, ("unique", "novel", "report", "canonical", "against"))):
        return None
    canonical = import_function(arguments.canonical) if arguments.canonical else str
    required = {term.name: term.feature for term in run.stored.terms if term.weight is None}
    sample_filter = SampleFilter(arguments.unique, arguments.novel, required, canonical)
    if arguments.against:
        texts = read_sequences(Source(arguments.against, arguments.column)).texts
        is_words = getattr(run.stored.codec, "unit", None) == "words"
        sample_filter.know(" ".join(text.split()) if is_words else text for text in texts)
    elif (stored := run.file_sequences()) is not None:
        sample_filter.know(stored)
    require(
        sample_filter.known is not None or not arguments.novel,
        "this run has no private file with a copy of its data, so --novel needs --against FILE",
    )
    return sample_filter


def _sampler(run: Run, arguments: argparse.Namespace, energy: LogEnergy | None) -> Sampler | None:
    """None for SMC, whose samples have no density that can be computed."""
    if arguments.beta is None and arguments.particles is None:
        return run.sampler(arguments.model, energy)
    flag = "--beta" if arguments.particles is None else "--particles"
    require(arguments.model != "prior", f"{flag} works on the policy, not on --model prior")
    if arguments.beta is None:
        return None
    sampler = run.target(energy).at(arguments.beta)
    distance = f"total variation from p {sampler.threshold.total_variation:.4f}"
    say(f"acceptance rate {sampler.threshold.acceptance:.4f}, {distance}")
    if not run.target(energy).is_trusted:
        say("warning: the effective sample size is too low to trust these estimates")
    return sampler


def _energy_to_print(run: Run, function: LogEnergy | None) -> LogEnergy | None:
    try:
        return run.target(function).energy
    except UserError as error:
        if function is not None:
            raise
        say(f"There is no log_energy, since {error}")
        return None


def _by_smc(
    run: Run, arguments: argparse.Namespace, n: int, seed: int, energy: LogEnergy | None
) -> Batch:
    drawn = run.smc(n, arguments.particles, seed, energy)
    if n > 1 and seed == arguments.seed:
        say(f"log Z {drawn.log_z:.4f}, with a standard error of {drawn.log_z_error:.2g}")
    return drawn.batch


def _print(
    run: Run,
    arguments: argparse.Namespace,
    batch: Batch,
    sampler: Sampler | None,
    energy: LogEnergy | None,
) -> None:
    if arguments.format == "jsonl":
        rows = run.details(batch, sampler, energy)
        print_lines([json.dumps(row) for row in rows])
    else:
        print_lines(
            [*map(one_line if run.is_language_model else str, run.stored.codec.decode(batch))]
        )


def _report(run: Run, sample_filter: SampleFilter, printed: int, wanted: int) -> None:
    reasons = ", ".join(f"{count} {reason}" for reason, count in sample_filter.dropped.items())
    dropped = f"dropped {sample_filter.dropped.total()}" + (f" ({reasons})" if reasons else "")
    drawn = sample_filter.counts["drawn"]
    say(f"Drew {drawn} samples, {dropped}, and kept {printed}. Of those drawn:")
    for name, share in sample_filter.figures().items():
        say(f"  {name}: {share:.1%}")
    if (log_z := run.metrics.get("log_z")) is not None:
        say(f"The run's log Z is {log_z:.4f}")
    if printed < wanted:
        say(f"warning: only {printed} of the {wanted} samples could be found")
