"""The short specs that name features, such as contains:CACGTG, for any vocabulary."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gamrl_ray.errors import UserError, require
from gamrl_ray.features import text, tokens
from gamrl_ray.features.calls import naming_failures
from gamrl_ray.features.feature import Feature, all_of, by_prompt, length, negated, zero_to_one
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.sequences.batch import Prompt
from gamrl_ray.sequences.prompts import filled, named_fields
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.text import composed, read_lines
from gamrl_ray.sequences.vocabulary import Codec, Vocabulary, tokenise
from gamrl_ray.user_code.importing import FEATURE_KINDS, import_function, names_a_function

LENGTH_POWERS = {"length": 1, "length_squared": 2}
FILLED_KINDS = set(FEATURE_KINDS) - {"json", "classifier", "score", "not"}
ADVICE = f"features are {':, '.join(FEATURE_KINDS)}:, length, length_squared and module:function"


def function_of(spec: str) -> Callable[..., object] | None:
    """The user's function, if the spec names one."""
    return import_function(spec) if names_a_function(spec) else None


def _positive(spec: str) -> tuple[str, str]:
    """The kind and its argument, under any number of not:."""
    kind, _, argument = re.sub("^(not:)*", "", spec).partition(":")
    return kind, argument


def _model_and_label(spec: str) -> tuple[str, str]:
    kind, argument = _positive(spec)
    model, _, label = argument.rpartition(":")
    if kind == "score" and not model:
        model, label = label, ""
    require(model and (label or kind == "score"), f"feature {spec!r} is not {kind}:MODEL:LABEL")
    return model, label


def classifier_of(spec: str) -> str | None:
    """The model of `classifier:MODEL:LABEL` or `score:MODEL:LABEL`."""
    return _model_and_label(spec)[0] if _positive(spec)[0] in ("classifier", "score") else None


def fields_in(spec: str) -> list[str]:
    """Those of a prompt's row that the spec names."""
    kind, argument = _positive(spec)
    return named_fields(argument) if kind in FILLED_KINDS else []


def read_files(specs: Iterable[str], has_fields: bool = False) -> dict[str, str]:
    """The word lists and schemas that they name. A run keeps these, and never reads them again."""
    files = {}
    for spec in specs:
        kind, path = _positive(spec)
        if kind == "json" and path:
            files[path] = "\n".join(read_lines(Path(path).expanduser()))
        elif kind == "words" and path and not (has_fields and fields_in(spec)):
            words = read_sequences(Source(Path(path))).texts
            files[path] = "\n".join(sorted(set(words)))
    return files


@dataclass(frozen=True)
class Resources:
    """What specs refer to, besides the user's functions."""

    # From `read_files`.
    files: Mapping[str, str] = field(default_factory=dict)
    models: Mapping[str, Snapshot] = field(default_factory=dict)
    # Whether {name} stands for a field of the prompt's row.
    has_fields: bool = False
    # Whether a sample goes on from its prompt, where a chat model's or a translator's answers it.
    continues_prompt: bool = True


def parse_feature(spec: str, codec: Codec, resources: Resources = Resources()) -> Feature:
    try:
        if resources.has_fields and _positive(spec)[0] in FILLED_KINDS:
            if fields_in(spec):
                span = None if _positive(spec)[0] == "count" else zero_to_one
                return by_prompt(lambda prompt: _filled(spec, prompt, codec), span)
            return _parse(filled(spec, {})[0], codec, resources)
        return _parse(spec, codec, resources)
    except UserError as error:
        raise UserError(f"feature {spec!r}: {error}") from None


def parse_reward(spec: str, codec: Codec, resources: Resources) -> Feature:
    """Any feature may be one."""
    if not names_a_function(spec):
        return parse_feature(spec, codec, resources)
    return text.from_function(spec, naming_failures(spec, import_function(spec)), codec)


def _filled(spec: str, prompt: Prompt, codec: Codec) -> Feature:
    """A list gives a spec for each item, and all must hold. Only words: takes any one of them."""
    (kind, argument), fields = _positive(spec), json.loads(prompt.fields or "{}")
    negations = spec.removesuffix(f"{kind}:{argument}")
    arguments = filled(argument, fields, re.escape if kind in ("regex", "copies") else str)
    if kind == "words":
        feature = text.from_words(tuple(arguments), codec)
        return negated(feature) if negations.count(":") % 2 else feature
    each = [parse_feature(f"{negations}{kind}:{x}", codec).at(prompt) for x in arguments]
    return each[0] if len(each) == 1 else all_of(each, len(codec))


def _parse(spec: str, codec: Codec, resources: Resources) -> Feature:
    if spec in LENGTH_POWERS:
        return length(LENGTH_POWERS[spec], len(codec))
    kind, colon, argument = spec.partition(":")
    require(colon, ADVICE)
    if names_a_function(spec):
        try:
            return text.from_function(spec, import_function(spec), codec)
        except UserError as error:
            raise UserError(f"{error}; {ADVICE}") from None
    require(argument, "nothing follows the colon")
    if kind == "not":
        require(
            not names_a_function(argument), "not: does not take a function; negate it in your code"
        )
        return negated(_parse(argument, codec, resources))
    if classifier_of(spec):
        model, label = _model_and_label(spec)
        require(model in resources.models, "only the lm task takes a classifier")
        if kind == "score":
            return text.from_score(
                spec, resources.models[model], label, codec, resources.continues_prompt
            )
        return text.from_classifier(spec, resources.models[model], label, codec)
    if kind in ("words", "json"):
        require(argument in resources.files, "its file is not among those that were read")
        content = resources.files[argument]
        if kind == "json":
            return text.from_schema(content, codec)
        return text.from_words(tuple(content.split("\n")), codec)
    if kind == "copies":
        require(not isinstance(codec, Vocabulary), "only the lm task has a prompt to copy from")
        return text.from_copies(argument, codec)
    if isinstance(codec, Vocabulary) and kind in tokens.KINDS:
        require(tokenise(argument, codec.unit), "nothing follows the colon")
        return tokens.KINDS[kind](argument, codec)
    return text.from_pattern(kind, argument, codec)


def parse_moments(requests: Sequence[str]) -> dict[str, float]:
    """Targets by spec, from SPEC=NUMBER."""
    targets = {}
    for request in requests:
        spec, _, number = composed(request).rpartition("=")
        require(spec not in targets, "--moment gives one feature two targets")
        try:
            targets[spec] = float(number)
        except ValueError:
            targets[spec] = math.nan
        require(spec and math.isfinite(targets[spec]), f"--moment {request!r} is not SPEC=NUMBER")
    return targets
