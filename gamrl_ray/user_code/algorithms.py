"""From what a user gives as an algorithm to its name and its default setting."""

import ast
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import Tunable
from gamrl_ray.user_code.importing import check_is_dataclass, import_class, name_of

AlgorithmSpec = str | Tunable | type[Tunable]


def resolve(spec: AlgorithmSpec, known: Mapping[str, Tunable]) -> tuple[str, Tunable]:
    """A name tells an instance from its class, as in `mymodule:MyLoss(power=2)`."""
    if isinstance(spec, str):
        return spec, _named(spec, known)
    kind = spec if isinstance(spec, type) else type(spec)
    require(issubclass(kind, Tunable), f"{kind.__name__} is not an algorithm: subclass OffPolicy")
    ours = {name: each for name, each in known.items() if type(each) is kind}
    if same := [name for name, each in ours.items() if spec in (each, kind)]:
        return same[0], ours[same[0]]
    name, default = next(iter(ours.items()), None) or (name_of(kind), _default(kind))
    config = default if isinstance(spec, type) else spec
    changed = [f"{k}={v!r}" for k, v in asdict(config).items() if v != getattr(default, k)]
    return name + (f"({','.join(changed)})" if changed else ""), config


def _default(kind: type[Tunable]) -> Tunable:
    check_is_dataclass(kind)
    try:
        settings = asdict(kind())
        is_plain = json.loads(json.dumps(settings)) == settings
    except TypeError:
        is_plain = False
    require(is_plain, f"each field of {kind.__name__} needs a default that is a number or text")
    return kind()


def _named(spec: str, known: Mapping[str, Tunable]) -> Tunable:
    name, bracket, arguments = spec.partition("(")
    require(
        name in known or ":" in name,
        f"unknown algorithm {name!r}: there are {', '.join(known)}, and module:Class for your own",
    )
    default = known.get(name) or _default(import_class(name, Tunable, "an algorithm's class"))
    if not bracket:
        return default
    try:
        call: Any = ast.parse(f"f({arguments}", mode="eval").body
        if call.args:
            raise ValueError("give each setting by name, as in lr=0.01")
        return replace(
            default, **{each.arg: ast.literal_eval(each.value) for each in call.keywords}
        )
    except (SyntaxError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{spec}: {error}") from None
