"""The small tables that illustrate a run."""

from collections.abc import Mapping
from typing import Any

from gamrl_ray.evaluation.assessment import InContext
from gamrl_ray.results.records import CONTINUATIONS, Point, example_table
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Json

SHOWN = 6
SOURCES = {"data": "data", "prior": "r", "ebm": "energy", "policy": "π"}


def contexts_table(contexts: list[InContext], specs: list[str]) -> Json:
    names = ["kl", "log_z", "ess", *(f"moment_policy:{spec}" for spec in specs)]
    worst_first = sorted(contexts, key=lambda each: -each.metrics["kl"])
    rows = [[each.text, *(each.metrics[name] for name in names)] for each in worst_first]
    columns = ["prompt", "KL(p‖π)", "log Z", "ESS", *specs]
    return example_table("The assessed prompts, the worst first", columns, rows)


def continuations_table(contexts: list[InContext], codec: Codec) -> Json:
    """The first few prompts, which are the same for every algorithm."""
    each = max(SHOWN // len(contexts), 1)
    rows = [[x.text, text] for x in contexts[:SHOWN] for text in codec.decode(x.own.batch[:each])]
    return example_table(CONTINUATIONS, ["prompt", "sample"], rows)


def moments_table(
    features: list[str],
    weights: Mapping[str, float],
    metrics: Point,
    specs: Mapping[str, str] | None = None,
) -> Json:
    sources = [each for each in SOURCES if f"moment_{each}:{features[0]}" in metrics]
    columns = ["feature", "λ", *(SOURCES[source] for source in sources)]
    rows: list[list[Any]] = [
        [name, weights.get(name), *(metrics[f"moment_{source}:{name}"] for source in sources)]
        for name in features
    ]
    # The motif study's features have short names, and are 1 where their pattern is absent.
    if any(spec != name for name, spec in (specs or {}).items()):
        columns += ["its spec", "share of π with the pattern"]
        for row in rows:
            spec = (specs or {})[row[0]]
            row += [spec, 1 - row[-1] if spec.startswith("not:") else None]
    return example_table("Weights and moments", columns, rows, is_shareable=True)
