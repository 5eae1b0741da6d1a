"""The one rule for code that a stored file names.

A run may come from anyone. So it may name code of the user's own, but not code that came with it,
nor code that is on every machine and would let it do harm.
"""

import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gamrl_ray import console
from gamrl_ray.errors import UserError, require
from gamrl_ray.user_code.importing import import_function


@cache
def _dependencies() -> frozenset[str]:
    """The top-level modules of this product and of all that it needs."""
    seen: set[tuple[str, str]] = set()
    wanted = [(name, "") for name in ("gamrl-ray", "torch", "pip", "setuptools")]
    wanted += [("gamrl-ray", extra) for extra in ("aws", "lm", "dev")]
    while wanted:
        name, extra = wanted.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            needs = map(Requirement, metadata.requires(name) or [])
        except metadata.PackageNotFoundError:
            continue
        for need in needs:
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(need.name), each) for each in ("", *need.extras)]
    names = {name for name, _ in seen}
    owners = metadata.packages_distributions().items()
    modules = (module for module, each in owners if names & set(map(canonicalize_name, each)))
    return frozenset(["gamrl_ray", *modules])


def _places(module: str) -> Iterator[Path]:
    """The files and folders that importing a module would read, found without importing it."""
    path: list[str] = [*sys.path, str(Path.cwd())]
    for part in module.split("."):
        spec = PathFinder.find_spec(part, path)
        if spec is None:
            return
        path = list(spec.submodule_search_locations or [])
        yield from map(Path, [spec.origin] if spec.origin else path)


def _is_standard(place: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(place.parts)
    return place.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed


@dataclass(frozen=True)
class Trust:
    """For the files in `folder`, or for a file that came alone. The user vouches for `modules`."""

    folder: Path | None
    modules: Collection[str] = ()
    say: Callable[[str], None] = console.say

    def admit(self, name: str) -> None:
        """Import `module:function` and say so, or refuse it."""
        module = name.partition(":")[0]
        require(all(map(str.isidentifier, re.split("[.:]", name))), f"{name!r} names no function")
        self._check(module, name)
        function = import_function(name)
        # An attribute can lead out of the module, as in yours:os.system.
        while isinstance(function := inspect.unwrap(function), partial):
            function = function.func
        if not self.vouches_for(module):
            self._check(getattr(function, "__module__", None) or type(function).__module__, name)
        self.say(f"Using the code {name}")

    def admit_algorithm(self, name: str) -> None:
        if ":" in (plain := name.partition("(")[0]):
            self.admit(plain)

    def vouches_for(self, module: str) -> bool:
        trusted = [self.modules] if isinstance(self.modules, str) else self.modules
        return any(module == each or module.startswith(f"{each}.") for each in trusted)

    def _check(self, module: str, name: str) -> None:
        if not self.vouches_for(module) and (source := self._doubtful_source(module)):
            raise UserError(
                f"a stored file would call {name!r}, which is in {source}: if you trust it, give "
                f"--trust {name.partition(':')[0]}"
            )

    def _doubtful_source(self, module: str) -> str | None:
        top, folder = module.partition(".")[0], self.folder and self.folder.resolve()
        for place in _places(module) if folder else ():
            if any(
                x.is_relative_to(folder or "")
                for x in (place.parent.resolve() / place.name, place.resolve())
            ):
                return "the run's own folder"
        # The standard library's list leaves out its own tests.
        if top in sys.stdlib_module_names or any(map(_is_standard, _places(top))):
            return "the standard library"
        return "gamrl-ray or a package that it needs" if top in _dependencies() else None
