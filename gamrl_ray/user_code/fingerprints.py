"""Fingerprints of users' code, so that editing one never reuses old results."""

import dis
import functools
import importlib.util
import inspect
import logging
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from types import CodeType, FunctionType, ModuleType

from gamrl_ray.storage import digest

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A task's list of algorithms is left out too, so that editing one leaves the others' runs alone.
_GENERATED = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_GENERATED |= {"_abc_impl", "ALGORITHMS"}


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

    def _is_own(self, module: ModuleType | None) -> bool:
        return _is_users(module)

    def _text(self, code: CodeType) -> object:
        return _source(code)

    def _members(self, value: object) -> dict[str, object]:
        return {k: v for k, v in getattr(value, "__dict__", {}).items() if _matters(k, v)}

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
        if isinstance(value, ModuleType) or not self._is_own(module):
            return [getattr(value, "__wrapped__", None)] if isinstance(value, FunctionType) else []
        assert module is not None
        self.modules[module.__name__] = module
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        return [self._members(value), *(value.__bases__ if isinstance(value, type) else [owner])]

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        names = list(dict.fromkeys(_names(function.__code__)))
        yield from (self._text(function.__code__), function.__defaults__, function.__kwdefaults__)
        yield from (cell.cell_contents for cell in function.__closure__ or ())
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            if isinstance(value, ModuleType) and self._is_own(value):
                self.modules[value.__name__] = value
                yield from (vars(value)[name] for name in names if name in vars(value))
            yield value


class _PlugInWalk(_Walk):
    """For code that cannot be probed on a fixed batch, so that the walk must miss nothing.

    It reads bytecode, since a file may have been edited since it was imported.
    """

    def __init__(self, root: type) -> None:
        self._package = root.__module__.partition(".")[0]
        super().__init__([root])

    def _is_own(self, module: ModuleType | None) -> bool:
        """A plug-in's own package counts even where it is installed."""
        return (
            _is_users(module) or getattr(module, "__name__", "").partition(".")[0] == self._package
        )

    def _text(self, code: CodeType) -> object:
        constants = [self._text(x) if isinstance(x, CodeType) else x for x in code.co_consts]
        return [code.co_code, code.co_names, constants]

    def _members(self, value: object) -> dict[str, object]:
        generated = _GENERATED | ({"__init__"} if is_dataclass(value) else set())
        return {
            name: member
            for name, member in getattr(value, "__dict__", {}).items()
            if (name not in generated) and (inspect.isfunction(member) or not name.startswith("__"))
        }

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        # By name, so that changing a base class or an imported function counts.
        name = value.__name__ if isinstance(value, ModuleType) else None
        parts = [*super()._parts(value), getattr(value, "__qualname__", name)]
        is_opaque = hasattr(value, "__dict__") and all(part is None for part in parts)
        return self._library_parts(value) if is_opaque else parts

    def _library_parts(self, value: object) -> list[object]:
        """A library's object, such as a loss module or a namespace of settings."""
        if isinstance(value, logging.Logger):
            return []
        members = vars(value).items()
        plain = str, int, float, list, tuple, dict, type(value)
        public = {k: v for k, v in members if not k.startswith("_") and isinstance(v, plain)}
        return [type(value).__qualname__, public]

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        yield from super()._function_parts(function)
        names = list(dict.fromkeys(_names(function.__code__)))
        # Through dotted names, such as package.module.helper.
        reached = [function.__globals__.get(name) for name in names]
        for each in dis.get_instructions(function):
            top = each.opname == "IMPORT_NAME" and each.argval.partition(".")[0]
            spec = top and importlib.util.find_spec(top)
            if spec and spec.has_location and not str(spec.origin).startswith(_INSTALLED):
                reached.append(importlib.import_module(each.argval))
        seen = set()
        for module in reached:
            if isinstance(module, ModuleType) and self._is_own(module) and module not in seen:
                seen.add(module)
                self.modules[module.__name__] = module
                members = [vars(module).get(name) for name in names]
                reached += members
                yield members


def is_plug_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] != "gamrl_ray"


def plug_in_fingerprint(*kinds: type) -> str | None:
    """Of those classes that are not the product's own, if there are any."""
    texts = [_PlugInWalk(kind).texts for kind in kinds if is_plug_in(kind)]
    return digest(texts) if texts else None


def plug_in_modules(*kinds: type) -> list[ModuleType]:
    walks = [_PlugInWalk(kind) for kind in kinds if is_plug_in(kind)]
    modules = {name: module for walk in walks for name, module in walk.modules.items()}
    return [module for name, module in sorted(modules.items()) if name != "__main__"]


def fingerprint(code: object, values: Iterable[float]) -> str:
    """From its source, and from its values on a fixed batch, which catch what source cannot."""
    return digest([_Walk([code]).texts, [f"{value:.6g}" for value in values]])


def modules_of(*code: object) -> list[ModuleType]:
    """The user's top-level modules that this code needs. Ray itself sends a script's code."""
    return top_level(_Walk(code).modules.values())


def top_level(modules: Iterable[ModuleType]) -> list[ModuleType]:
    names = {module.__name__.partition(".")[0] for module in modules} - {"__main__"}
    return [sys.modules[name] for name in sorted(names) if _is_users(sys.modules.get(name))]
