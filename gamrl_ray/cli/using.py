"""gamrl score, translate, export, check and inspect."""

import argparse
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any, get_args

from gamrl_ray.cli.parsing import Parser, add_cell, add_options, cell_in, given
from gamrl_ray.console import say
from gamrl_ray.errors import require
from gamrl_ray.runs.export import export as export_policy
from gamrl_ray.runs.loading import load_run
from gamrl_ray.runs.trained import ModelName, Run
from gamrl_ray.sequences.batch import Prompt
from gamrl_ray.sequences.prompts import prompt_of
from gamrl_ray.sequences.readers import Source, read_generations, read_sequences, read_texts
from gamrl_ray.sequences.vocabulary import Unit, tokenise
from gamrl_ray.storage import Json
from gamrl_ray.tasks.bleu.corpus import tidy
from gamrl_ray.user_code.importing import import_function


def add_run(parser: Parser, model: str | None = "policy") -> None:
    parser.add_argument("folder", metavar="DIR", help="a run, or a sweep for its winner")
    usual = model or "target, if the run has its energy and aimed at it"
    parser.add_argument(
        "--model", choices=get_args(ModelName), default=model, help=f"(default: {usual})"
    )
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--trust", action="append", default=[], metavar="MODULE", help="let the run call its code"
    )
    lm = parser.add_argument_group("for a language model")
    lm.add_argument("--prompt", metavar="TEXT", help="(default: the first that it was trained on)")
    lm.add_argument("--model-cache", metavar="DIR", help="where the model is, or is downloaded to")
    cell = parser.add_argument_group("which winner of a sweep")
    cell.add_argument("--size", type=int, metavar="N", help="(default: the largest)")
    cell.add_argument("--algorithm", metavar="NAME", help="(default: the best in the search)")
    cell.add_argument("--variant", metavar="MOTIF", help="(default: the first)")
    add_cell(cell)


def load(arguments: argparse.Namespace) -> Run:
    cell = arguments.size, arguments.algorithm, arguments.variant
    options = {name: getattr(arguments, name) for name in ("device", "trust", "model_cache")}
    run = load_run(arguments.folder, *cell, **options, cell=cell_in(arguments))
    return run if arguments.prompt is None else run.given(arguments.prompt)


def print_lines(lines: Sequence[object]) -> None:
    print("".join(f"{line}\n" for line in lines), end="")


def score(parser: Parser, argv: Sequence[str]) -> None:
    add_run(parser)
    parser.add_argument("--energy", metavar="MODULE:FUNCTION", help="an energy of your own")
    add_options(parser, "the sequences", [Source])
    arguments = parser.parse_args(argv)
    run, energy = load(arguments), import_function(arguments.energy) if arguments.energy else None
    source = Source(**given(arguments, Source))
    found: list[tuple[Any, Json | None]]
    if run.is_language_model:
        found = read_generations(source)
    else:
        found = [(text, None) for text in read_sequences(source, keep_blank=True).texts]

    def prompt_for(row: Json | None) -> Prompt | None:
        """A sample that names its prompt is scored under it."""
        if row is None or not isinstance(row.get("prompt"), str) or arguments.prompt is not None:
            return None
        own = row | {k.removeprefix("row_"): v for k, v in row.items() if k.startswith("row_")}
        return prompt_of(own, row["prompt"], None, run.language_model.lm.fields)

    for prompt, group in groupby(found, lambda each: prompt_for(each[1])):
        own = run if prompt is None else run.given(prompt)
        scores = own.score([sequence for sequence, _ in group], arguments.model, energy)
        print_lines([f"{value:.6f}" for value in scores])


def export(parser: Parser, argv: Sequence[str]) -> None:
    add_run(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="a whole model, and not an adapter")
    arguments = parser.parse_args(argv)
    run = load(arguments)
    require(run.is_language_model, "only a run of the lm task can be exported")
    require(arguments.model == "policy", "only the policy can be exported")
    written = export_policy(run.language_model.lm, arguments.out, arguments.merge)
    say(f"Wrote {written} to {arguments.out}")


def translate(parser: Parser, argv: Sequence[str]) -> None:
    add_run(parser)
    add_options(parser, "the sentences", [Source])
    parser.add_argument("--seed", type=int, metavar="N", help="sample, where the default is greedy")
    arguments = parser.parse_args(argv)
    texts = read_texts(Source(**given(arguments, Source)), keep_blank=True).texts
    sentences = [tidy(text, f"{arguments.file}, record {n}") for n, text in enumerate(texts, 1)]
    print_lines(load(arguments).translate(sentences, arguments.model, arguments.seed))


def check(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("name", metavar="MODULE:CLASS")
    name = parser.parse_args(argv).name
    from gamrl_ray import contracts

    try:
        print_lines([f"ok: {passed}" for passed in contracts.check(name)])
    except AssertionError as error:
        say(f"failed: {error}")
        return 1
    return 0


def inspect(parser: Parser, argv: Sequence[str]) -> None:
    add_options(parser, "the sequences", [Source])
    parser.add_argument("--tokens", choices=get_args(Unit), default="characters")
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
