"""Calls of a slow feature, such as the user's own function: checked and remembered."""

import functools
import inspect
import math
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, TypeVar

from gamrl_ray import progress
from gamrl_ray.errors import UserError, require

KEPT_VALUES, TEXTS_A_CALL = 500_000, 256
# Characters of a text, in a message.
SHOWN = 200
Function = TypeVar("Function", bound=Callable[..., Any])


def batched(function: Function) -> Function:
    """Marks a feature that takes a list of texts, and gives a number for each."""
    function.takes_batches = True  # type: ignore[attr-defined]
    return function


# The values that were used least recently go first.
_known: ContextVar[OrderedDict[bytes, float] | None] = ContextVar("known", default=None)
# How many texts each function has been given in this process.
CALLS = Counter[str]()


@contextmanager
def remembering_calls() -> Iterator[None]:
    """For one run. An inner use shares the outer one's values."""
    known = _known.get()
    token = _known.set(OrderedDict() if known is None else known)
    try:
        yield
    finally:
        _known.reset(token)


def naming_failures(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but an exception in it stops the run with the text that caused it."""
    takes_batches = getattr(function, "takes_batches", False)

    @functools.wraps(function)
    def guarded(*given: Any) -> Any:
        try:
            return function(*given)
        except UserError:
            raise
        except Exception as error:
            if takes_batches and len(given[0]) > 1:
                for call in zip(*given, strict=True):
                    guarded(*([each] for each in call))
            texts = given[0] if takes_batches else [given[0]]
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            others = f" and {len(texts) - 1} other texts" * (len(texts) > 1)
            raise UserError(f"{name} raised {cause}, for {texts[0][:SHOWN]!r}{others}") from error

    return guarded


def _takes_context(function: Callable[..., Any]) -> bool:
    """Whether it cannot be called with a text alone."""
    try:
        inspect.signature(function).bind("")
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)  # a ValueError is a built-in without a signature
    return False


def values_of(
    name: str, function: Callable[..., Any], texts: Sequence[str], contexts: Sequence[str]
) -> list[float]:
    if (known := _known.get()) is None:
        known = OrderedDict()
    calls = list(zip(*([texts, contexts] if _takes_context(function) else [texts]), strict=True))
    keys = [blake2b(f"{name} {x}".encode(), digest_size=16).digest() for x in calls]
    found = {key: known.pop(key) for key in dict.fromkeys(keys) if key in known}
    missing = list({k: x for k, x in zip(keys, calls, strict=True) if k not in found}.items())
    size = TEXTS_A_CALL if getattr(function, "takes_batches", False) else 1
    for start in range(0, len(missing), size):
        own_keys, part = zip(*missing[start : start + size], strict=True)
        columns = [list(column) for column in zip(*part, strict=True)]
        given = function(*columns) if size > 1 else [function(*part[0])]
        CALLS[name] += len(part)
        require(
            hasattr(given, "__len__") and len(given) == len(part),
            f"{name} takes batches, so it must give one number for each of its {len(part)} texts",
        )
        found |= {k: _checked(name, *x) for k, *x in zip(own_keys, given, columns[0], strict=True)}
        progress.note(f"{name} has had {start + len(part):,} of {len(missing):,} texts")
    known |= found
    for _ in range(len(known) - KEPT_VALUES):
        known.popitem(last=False)
    return [found[key] for key in keys]


def _checked(name: str, number: Any, text: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number):
            return float(number)
    shown = " ".join(reprlib.repr(number).split())
    raise UserError(f"{name} gave {shown} for {text[:SHOWN]!r}; a feature gives one finite number")
