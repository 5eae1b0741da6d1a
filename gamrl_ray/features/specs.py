"""The short specs that name features, such as contains:CACGTG, for any vocabulary."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from gamrl_ray.errors import UserError, require
from gamrl_ray.features import text, tokens
from gamrl_ray.features.feature import Feature, length, negated
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.sequences.text import composed
from gamrl_ray.sequences.vocabulary import Codec, Vocabulary, tokenise
from gamrl_ray.user_code.importing import FEATURE_KINDS, import_function, names_a_function

LENGTH_POWERS = {"length": 1, "length_squared": 2}
ADVICE = f"features are {':, '.join(FEATURE_KINDS)}:, length, length_squared and module:function"


def function_of(spec: str) -> Callable[..., object] | None:
    """The user's function, if the spec names one."""
    return import_function(spec) if names_a_function(spec) else None


def classifier_of(spec: str) -> str | None:
    """The model of `classifier:MODEL:LABEL`."""
    kind, _, rest = re.sub("^(not:)*", "", spec).partition(":")
    if kind != "classifier":
        return None
    require(all(rest.rpartition(":")), f"feature {spec!r} is not classifier:MODEL:LABEL")
    return rest.rpartition(":")[0]


def parse_feature(
    spec: str, codec: Codec, classifiers: Mapping[str, Snapshot] | None = None
) -> Feature:
    """`classifiers` has the files of the models that a spec may name."""
    try:
        return _parse(spec, codec, classifiers or {})
    except UserError as error:
        raise UserError(f"feature {spec!r}: {error}") from None


def _parse(spec: str, codec: Codec, classifiers: Mapping[str, Snapshot]) -> Feature:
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
        return negated(_parse(argument, codec, classifiers))
    if model := classifier_of(spec):
        require(model in classifiers, "only the lm task takes a classifier")
        return text.from_classifier(spec, classifiers[model], argument.rpartition(":")[2], codec)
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
