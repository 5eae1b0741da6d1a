"""The typed description of a stored sequence model, or of the preparation that runs share."""

from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from gamrl_ray.results.records import Point
from gamrl_ray.sequences.vocabulary import Unit, Vocabulary
from gamrl_ray.storage import Bundle, Json


class VocabularyDescription(TypedDict):
    symbols: list[str]
    unit: Unit


class GamDescription(TypedDict):
    kind: Literal["gam"]
    # Specs and λ, by the feature's name.
    features: dict[str, str]
    weights: dict[str, float]
    required: list[str]
    # The moments that the user asked for.
    targets: NotRequired[dict[str, float]]
    unfitted: NotRequired[list[str]]
    # The content of each word list and schema, by the path in its spec.
    files: NotRequired[dict[str, str]]


class ProcessDescription(TypedDict):
    kind: Literal["process"]
    process: Json


class FunctionDescription(TypedDict):
    kind: Literal["function"]
    lengths: tuple[int, int]


class TableDescription(TypedDict):
    kind: Literal["table"]


class Description(TypedDict):
    """Networks and weighted samples add entries of their own, under their groups' names."""

    kind: Literal["sequences"]
    vocabulary: VocabularyDescription
    energy: NotRequired[
        GamDescription | ProcessDescription | FunctionDescription | TableDescription
    ]
    metrics: Point
    warnings: list[str]


def new_bundle(vocabulary: Vocabulary) -> Bundle:
    symbols = VocabularyDescription(symbols=list(vocabulary.symbols), unit=vocabulary.unit)
    return Bundle({**Description(kind="sequences", vocabulary=symbols, metrics={}, warnings=[])})


def described(bundle: Bundle) -> Description:
    return cast(Description, bundle.info)


def stored_vocabulary(bundle: Bundle) -> Vocabulary:
    return Vocabulary(**described(bundle)["vocabulary"])
