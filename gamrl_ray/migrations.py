"""Files of older formats, converted as they are read. No other module knows what they held.

Each step takes one format to the next. Nothing on disk is changed.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]


def migrate(content: Json, version: int, arrays: Arrays) -> None:
    """In place. `content` is a plan, a record, or the description of these arrays."""
    for step in (_from_format_1, _from_format_2)[max(version, 1) - 1 :]:
        step(content, arrays)


def _from_format_1(content: Json, arrays: Arrays) -> None:
    if "budgets" in content:
        content |= {"spaces": {}, "sliding": False}
    elif "setting" in content:
        content["results_version"] = 1
    elif content.get("kind") == "sequences":
        for network in content.keys() & {"prior", "policy", "start", "pilot"}:
            content[network]["kind"] = "lstm"


def _from_format_2(content: Json, arrays: Arrays) -> None:
    if "options" in content:
        _name_implied_options(content["task"], content["options"])
    if "budgets" in content:
        _plan_from_format_2(content)
    elif "setting" in content:
        # Only a run that aims at p picks its best policy. The first results version never did.
        is_first = content.setdefault("results_version", 1) == 1
        aims = content["setting"]["algorithm"] != "reinforce"
        content["aims_at_target"] = aims if is_first else "best_step" in content["metrics"]
    elif content.get("kind") in ("sequences", "lm"):
        _model_from_format_2(content, arrays)


def _name_implied_options(task: str, options: Json) -> None:
    """These two were left out at what had once been their only value."""
    if task != "lm" and {"batch_size", "max_updates"} <= options.keys():
        options.setdefault("policy", "copy")
    if task == "motif":
        options.setdefault("prior_schedule", "published")


def _plan_from_format_2(plan: Json) -> None:
    # A sweep that began in format 1 chose its trials in another way.
    plan["can_be_extended"] = plan.pop("sliding")
    for space in plan["spaces"].values():
        # Its runs have no fingerprint, and were taken to be of the code that first carried it on.
        if space.pop("format_1_fingerprint", None) == space["fingerprint"]:
            space["fingerprint"] = None
    if plan["spaces"] and not plan["can_be_extended"]:
        plan["layout"]["notes"].append(MIXED_RELEASES)


MIXED_RELEASES = (
    "This sweep was carried on by a later release, whose corrections may alter results. runs.csv "
    "has each run's results_version."
)


def _model_from_format_2(info: Json, arrays: Arrays) -> None:
    is_twisted = info.get("policy", {}).get("kind") in ("twisted", "pretrained_twisted")
    if is_twisted:
        info["policy"]["kind"] = "twisted"
    for name in list(arrays):
        renamed = re.sub(r"(?<=table[./])rises$", "increments", name)
        if is_twisted:
            renamed = re.sub(r"^policy/(?!table\.)", "policy/head.", renamed)
        arrays[renamed] = arrays.pop(name)
        if info["kind"] == "lm" and renamed.endswith("increments"):
            arrays[renamed] = arrays[renamed].clip(min=-60)
    if info["kind"] == "lm":
        info["energy"]["targets"] = info.pop("targets")
        info["drops_first_space"] = False


def with_spaces(plan: Json, settings: Iterable[Json]) -> Json:
    """A plan of format 1 only names what it searched, so the rest is read from its runs."""
    if not (missing := plan.get("searched", {}).keys() - plan.get("spaces", {}).keys()):
        return plan
    spaces, trials = {}, [each for each in settings if each["proposal"] is not None]
    for algorithm in sorted(missing):
        tried = [each["params"] for each in trials if each["algorithm"] == algorithm]
        dimensions: Json = {}
        for name in plan["searched"][algorithm] if tried else ():
            values = sorted({params[name] for params in tried})
            is_choice = name in plan["choices"][algorithm]
            dimensions[name] = (
                {"values": values} if is_choice else {"low": values[0], "high": values[-1]}
            )
        spaces[algorithm] = {"dimensions": dimensions, "defaults": tried[0] if tried else {}}
    return plan | {"spaces": spaces | plan["spaces"]}


def holds_unlisted_tables(folder: Path, listed: Iterable[Path]) -> bool:
    """Tables had no manifest before format 3. A report has `counts`, and a comparison `sweeps`."""
    paths = {folder / "counts.tex", folder / "sweeps.tex"} - set(listed)
    openings = (path.read_bytes()[:200] for path in paths if path.is_file())
    return any(x.startswith(b"% Needs \\usepackage{booktabs") for x in openings)
