"""gamrl sample."""

import argparse
import json
from collections.abc import Iterator, Sequence

from gamrl_ray.cli.parsing import Parser
from gamrl_ray.cli.using import add_run, load, print_lines
from gamrl_ray.console import say
from gamrl_ray.errors import require
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.runs.sieve import Sieve
from gamrl_ray.runs.trained import Run
from gamrl_ray.seeding import derive_seed
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.text import one_line
from gamrl_ray.user_code.importing import import_function

# Filtering gives up after this many draws for each sample that was asked for.
MOST_DRAWS_A_SAMPLE = 50


def _arguments(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    add_run(parser)
    parser.add_argument("-n", type=int, default=10, metavar="N", help="how many (default: 10)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--format", choices=["text", "jsonl"], default="text")
    closer = parser.add_argument_group("getting closer to p than the policy is")
    method = closer.add_mutually_exclusive_group()
    method.add_argument(
        "--beta", type=float, metavar="X", help="keep x with chance p(x) / (β π(x))"
    )
    method.add_argument("--particles", type=int, metavar="K", help="SMC, with K particles a sample")
    closer.add_argument("--energy", metavar="MODULE:FUNCTION", help="an energy of your own")
    sieve = parser.add_argument_group("filtering, which draws until N are left")
    sieve.add_argument("--unique", action="store_true", help="drop repeats")
    sieve.add_argument("--novel", action="store_true", help="drop what the data file has")
    sieve.add_argument("--report", action="store_true", help="give the figures, and drop nothing")
    sieve.add_argument("--canonical", metavar="MODULE:FUNCTION", help="compare by this form")
    sieve.add_argument("--against", metavar="FILE", help="judge novelty by this file")
    sieve.add_argument("--column", metavar="NAME", help="that file's column")
    return parser.parse_args(argv)


def sample(parser: Parser, argv: Sequence[str]) -> None:
    arguments = _arguments(parser, argv)
    run, n = load(arguments), arguments.n
    if arguments.beta is not None or arguments.particles is not None:
        flag = "--beta" if arguments.particles is None else "--particles"
        require(arguments.model == "policy", f"{flag} works on the policy, not on --model prior")
    else:
        has_use = arguments.format == "jsonl" or not arguments.energy
        require(has_use, "--energy goes with --beta, --particles or --format jsonl")
    energy = import_function(arguments.energy) if arguments.energy else None
    sieve, printed, wanted, seed = _sieve(run, arguments), 0, n, arguments.seed
    while True:
        for batch in _batches(run, arguments, wanted, seed, energy):
            if sieve:
                batch = sieve.kept(batch, run.stored.codec.decode(batch), n - printed)
            _print(run, arguments, batch, energy)
            if (printed := printed + len(batch)) == n:
                break
        left = MOST_DRAWS_A_SAMPLE * n - sieve.counts["drawn"] if sieve else 0
        if not sieve or printed == n or left <= 0:
            break
        wanted = min(left, (n - printed + 2) * (sieve.counts["drawn"] + 1) // (printed + 1))
        seed = derive_seed(seed, "more samples")
    if sieve:
        _report(run, sieve, printed, n)


def _sieve(run: Run, arguments: argparse.Namespace) -> Sieve | None:
    require(arguments.against or not arguments.column, "--column goes with --against")
    if not any(map(vars(arguments).get, ("unique", "novel", "report", "canonical", "against"))):
        return None
    canonical = import_function(arguments.canonical) if arguments.canonical else str
    sieve = Sieve(arguments.unique, arguments.novel, run.stored.requirements(), canonical)
    if arguments.against:
        texts = read_sequences(Source(arguments.against, arguments.column)).texts
        is_words = getattr(run.stored.codec, "unit", None) == "words"
        sieve.know(" ".join(text.split()) if is_words else text for text in texts)
    elif (stored := run.file_sequences()) is not None:
        sieve.know(stored)
    require(
        sieve.known is not None or not arguments.novel,
        "this run holds no copy of a data file, so --novel needs --against FILE",
    )
    return sieve


def _batches(
    run: Run, arguments: argparse.Namespace, n: int, seed: int, energy: LogEnergy | None
) -> Iterator[Batch]:
    is_first = seed == arguments.seed
    if arguments.particles is not None:
        drawn = run.smc(n, arguments.particles, seed, energy)
        if n > 1 and is_first:
            say(f"log Z {drawn.log_z:.4f}, with a standard error of {drawn.log_z_error:.2g}")
        yield drawn.batch
    elif arguments.beta is not None:
        kept = run.quasi_rejection(n, arguments.beta, seed, energy)
        if is_first:
            distance = f"total variation from p {kept.total_variation:.4f}"
            say(f"acceptance rate {kept.acceptance:.4f}, {distance}")
        if is_first and not kept.trusted:
            say("warning: the effective sample size is too low to trust these estimates")
        yield kept.batch
    else:
        yield from run.sample_batches(n, arguments.model, seed)


def _print(run: Run, arguments: argparse.Namespace, batch: Batch, energy: LogEnergy | None) -> None:
    if arguments.format == "jsonl":
        rows = run.details(batch, arguments.model, energy)
        print_lines([json.dumps(row) for row in rows])
    else:
        print_lines(
            [*map(one_line if run.is_language_model else str, run.stored.codec.decode(batch))]
        )


def _report(run: Run, sieve: Sieve, printed: int, wanted: int) -> None:
    reasons = ", ".join(f"{count} {reason}" for reason, count in sieve.dropped.items())
    dropped = f"dropped {sieve.dropped.total()}" + (f" ({reasons})" if reasons else "")
    say(f"Drew {sieve.counts['drawn']} samples, {dropped}, and kept {printed}. Of those drawn:")
    for name, share in sieve.figures().items():
        say(f"  {name}: {share:.1%}")
    if (log_z := run.metrics.get("log_z")) is not None:
        say(f"The run's log Z is {log_z:.4f}")
    if printed < wanted:
        say(f"warning: only {printed} of the {wanted} samples could be found")
