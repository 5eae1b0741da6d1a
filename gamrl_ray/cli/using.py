"""gamrl sample, score, translate, check and inspect."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from gamrl_ray.cli.main import find_modules_here
from gamrl_ray.cli.parsing import Parser, add_options, given
from gamrl_ray.console import say
from gamrl_ray.errors import require
from gamrl_ray.runs.trained import Run, load_run
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.text import read_lines
from gamrl_ray.sequences.vocabulary import tokenise
from gamrl_ray.tasks.bleu.corpus import tidy
from gamrl_ray.user_code.importing import import_function


def _add_run(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run, or a sweep for its winner")
    parser.add_argument("--model", choices=["policy", "prior"], default="policy")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--trust", action="append", default=[], metavar="MODULE", help="let the run call its code"
    )
    cell = parser.add_argument_group("which winner of a sweep")
    cell.add_argument("--size", type=int, metavar="N", help="(default: the largest)")
    cell.add_argument("--algorithm", metavar="NAME", help="(default: the best in the search)")
    cell.add_argument("--variant", metavar="MOTIF", help="(default: the first)")


def _load(arguments: argparse.Namespace) -> Run:
    find_modules_here(
        None if arguments.trust or vars(arguments).get("energy") else Path(arguments.folder)
    )
    cell = arguments.size, arguments.algorithm, arguments.variant
    return load_run(arguments.folder, *cell, device=arguments.device, trust=arguments.trust)


def _print_lines(lines: Sequence[object]) -> None:
    print("".join(f"{line}\n" for line in lines), end="")


def sample(parser: Parser, argv: Sequence[str]) -> None:
    _add_run(parser)
    parser.add_argument("-n", type=int, default=10, metavar="N", help="how many (default: 10)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    closer = parser.add_argument_group("getting closer to p than the policy is")
    method = closer.add_mutually_exclusive_group()
    method.add_argument(
        "--beta", type=float, metavar="X", help="keep x with chance p(x) / (β π(x))"
    )
    method.add_argument("--particles", type=int, metavar="K", help="SMC, with K particles a sample")
    closer.add_argument("--energy", metavar="MODULE:FUNCTION", help="an energy of your own")
    arguments = parser.parse_args(argv)
    run = _load(arguments)
    if arguments.beta is None and arguments.particles is None:
        require(not arguments.energy, "--energy goes with --beta or --particles")
        for chunk in run.sample_chunks(arguments.n, arguments.model, arguments.seed):
            _print_lines(chunk)
        return
    flag = "--beta" if arguments.particles is None else "--particles"
    require(arguments.model == "policy", f"{flag} works on the policy, not on --model prior")
    energy = import_function(arguments.energy) if arguments.energy else None
    if arguments.particles is not None:
        drawn = run.smc(arguments.n, arguments.particles, arguments.seed, energy)
        _print_lines(drawn.sequences)
        if arguments.n > 1:
            say(f"log Z {drawn.log_z:.4f}, with a standard error of {drawn.log_z_error:.2g}")
        return
    kept = run.quasi_rejection(arguments.n, arguments.beta, arguments.seed, energy)
    _print_lines(kept.sequences)
    say(f"acceptance rate {kept.acceptance:.4f}, total variation from p {kept.total_variation:.4f}")
    if not kept.trusted:
        say("warning: the effective sample size is too low to trust these estimates")


def score(parser: Parser, argv: Sequence[str]) -> None:
    _add_run(parser)
    add_options(parser, "the sequences", [Source])
    arguments = parser.parse_args(argv)
    run = _load(arguments)
    texts = read_sequences(Source(**given(arguments, Source)), keep_blank=True).texts
    _print_lines([f"{value:.6f}" for value in run.score(texts, arguments.model)])


def translate(parser: Parser, argv: Sequence[str]) -> None:
    _add_run(parser)
    parser.add_argument("file", metavar="FILE", help="one sentence a line")
    parser.add_argument("--seed", type=int, metavar="N", help="sample, where the default is greedy")
    arguments = parser.parse_args(argv)
    lines = enumerate(read_lines(arguments.file), 1)
    sentences = [tidy(line, f"{arguments.file}, line {number}") for number, line in lines]
    _print_lines(_load(arguments).translate(sentences, arguments.model, arguments.seed))


def check(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("name", metavar="MODULE:CLASS")
    name = parser.parse_args(argv).name
    from gamrl_ray import contracts

    find_modules_here()
    try:
        _print_lines([f"ok: {passed}" for passed in contracts.check(name)])
    except AssertionError as error:
        say(f"failed: {error}")
        return 1
    return 0


def inspect(parser: Parser, argv: Sequence[str]) -> None:
    add_options(parser, "the sequences", [Source])
    parser.add_argument("--tokens", choices=["characters", "words"], default="characters")
    arguments = parser.parse_args(argv)
    reading = read_sequences(Source(**given(arguments, Source)))
    lengths, symbols = [], Counter[str]()
    for text in reading.texts:
        tokens = tokenise(text, arguments.tokens)
        lengths.append(len(tokens))
        symbols.update(tokens)
    commonest = " ".join(repr(symbol) for symbol, _ in symbols.most_common(40))
    print(f"format: {reading.format}")
    print(f"records: {len(lengths)} ({len(set(reading.texts))} distinct)")
    print(
        f"lengths: {min(lengths)} to {max(lengths)}, median {median(lengths):g}, "
        f"total {sum(lengths)}"
    )
    print(f"symbols: {len(symbols)}; the commonest: {commonest}")
    for text in reading.texts[:3]:
        print(f"example: {text[:70]!r}{'...' if len(text) > 70 else ''}")
