"""Fingerprints of users' functions, so that editing one never reuses old results."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from gamrl_ray.storage import digest

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_users(module: ModuleType | None) -> bool:
    if module is None or module.__name__.partition(".")[0] == "gamrl_ray":
        return False
    file = getattr(module, "__file__", None)
    return module.__name__ == "__main__" or bool(file and not file.startswith(_INSTALLED))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError:  # typed at a prompt
        constants = (_source(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts)
        return " ".join([code.co_code.hex(), *code.co_names, *constants])


def _matters(name: str, member: object) -> bool:
    """Private methods do. Private data is often a cache, and is left to the fixed batch."""
    if name.startswith("__"):
        return name == "__call__"
    return not name.startswith("_") or inspect.isroutine(member)


class _Walk:
    """Collects the source of a callable, and of the user's helpers and constants that it names."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.texts: list[str] = []
        self.modules: dict[str, ModuleType] = {}
        self._seen: dict[int, object] = {}
        for root in roots:
            self._visit(root)

    def _visit(self, value: object) -> None:
        if isinstance(value, str | bytes | int | float | None):
            self.texts.append(repr(value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(value):
                self._visit(part)

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(x for x in map(repr, value) if " at 0x" not in x)
        if isinstance(value, dict):
            return [part for item in value.items() for part in item]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
            return [value.__wrapped__]
        if hasattr(value, "tolist") and not isinstance(value, type):
            return [digest(repr(value.tolist()))]
        owner = value if isinstance(value, FunctionType | type) else type(value)
        module = sys.modules.get(owner.__module__)
        if isinstance(value, ModuleType) or not _is_users(module):
            return [getattr(value, "__wrapped__", None)] if isinstance(value, FunctionType) else []
        assert module is not None
        self.modules[module.__name__] = module
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        members = {k: v for k, v in getattr(value, "__dict__", {}).items() if _matters(k, v)}
        return [members, *(value.__bases__ if isinstance(value, type) else [owner])]

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        names = list(dict.fromkeys(_names(function.__code__)))
        yield from (_source(function.__code__), function.__defaults__, function.__kwdefaults__)
        yield from (cell.cell_contents for cell in function.__closure__ or ())
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            if isinstance(value, ModuleType) and _is_users(value):
                self.modules[value.__name__] = value
                yield from (vars(value)[name] for name in names if name in vars(value))
            yield value


def fingerprint(code: object, values: Iterable[float]) -> str:
    """From its source, and from its values on a fixed batch, which catch what source cannot."""
    return digest([_Walk([code]).texts, [f"{value:.6g}" for value in values]])


def modules_of(*code: object) -> list[ModuleType]:
    """The user's top-level modules that this code needs. Ray itself sends a script's code."""
    names = {name.partition(".")[0] for name in _Walk(code).modules} - {"__main__"}
    return [sys.modules[name] for name in sorted(names)]
