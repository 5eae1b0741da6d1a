"""The one rule for code that a stored file names.

A run, a sweep or a config may come from anyone. It may name code that this user has named before,
on a command line or in a call. Any other needs --trust.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from gamrl_ray import console
from gamrl_ray.errors import require
from gamrl_ray.sequences.text import composed
from gamrl_ray.user_code.importing import (
    allow_from_current_folder,
    import_function,
    names_a_function,
    was_named,
)


@dataclass(frozen=True)
class Trust:
    # Those of --trust.
    modules: Collection[str] = ()
    say: Callable[[str], None] = console.say

    def admit(self, name: str) -> None:
        """Import `module:function` and say so, or refuse it."""
        module = name.partition(":")[0]
        require(all(map(str.isidentifier, re.split("[.:]", name))), f"{name!r} names no function")
        require(
            self.vouches_for(module) or was_named(name),
            f"a stored file would run {name}, which you have not named before: if you trust it, "
            f"give --trust {module}",
        )
        allow_from_current_folder(*self._modules)
        import_function(name)
        self.say(f"Using the code {name}")

    def admit_settings(self, values: Iterable[object]) -> None:
        """Any setting may be a class, as a network is. `module:Loss(lr=0.1)` is one too."""
        names = (value.partition("(")[0].strip() for value in values if isinstance(value, str))
        for name in dict.fromkeys(names):
            if re.fullmatch(r"(?!\d)[\w.]+:.*", name, re.DOTALL):
                self.admit(name)

    def admit_space(self, requests: Iterable[str]) -> None:
        """The values in those of --search and --fix."""
        self.admit_settings(x for each in requests for x in each.rpartition("=")[2].split(","))

    def admit_options(self, options: Mapping[str, list[str]]) -> None:
        """A task's or a sweep's, each with its values as text."""
        self.admit_settings(
            x for key in ("task", "network", "algorithms") for x in options.get(key, [])
        )
        self.admit_space([*options.get("search", []), *options.get("fix", [])])
        features = [
            *options.get("feature", []),
            *options.get("require", []),
            *options.get("reward", []),
        ]
        features += [each.rpartition("=")[0] for each in options.get("moment", [])]
        for name in dict.fromkeys(filter(names_a_function, map(composed, features))):
            self.admit(name)
        for risk in ("trust_remote_code", "allow_pickle"):
            for model in (
                options.get("model", [""])
                if "true" in map(str.lower, options.get(risk, []))
                else ()
            ):
                require(
                    self.vouches_for(model),
                    f"a stored file has {risk}, so {model} may run code: if you trust it, give "
                    f"--trust {model}",
                )

    def vouches_for(self, module: str) -> bool:
        return any(module == each or module.startswith(f"{each}.") for each in self._modules)

    @property
    def _modules(self) -> Collection[str]:
        return [self.modules] if isinstance(self.modules, str) else self.modules
