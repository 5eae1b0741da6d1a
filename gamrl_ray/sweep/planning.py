"""Making a plan, or extending a stored one."""

import heapq
import json
import math
import secrets
from dataclasses import asdict, replace

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import Choice, flag
from gamrl_ray.results.folder import Say
from gamrl_ray.results.plan import Cell, Plan
from gamrl_ray.results.records import RESULTS_VERSION
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import digest
from gamrl_ray.sweep.search import grid
from gamrl_ray.sweep.settings import (
    EVAL_SEEDS,
    FINALIST_SEEDS,
    TRIALS_A_CELL,
    TUNING_SEEDS,
    SweepSettings,
)
from gamrl_ray.sweep.spaces import search_spaces
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.trust import Trust

SMALLEST_BATCH = 4
MAX_TRIALS = 1_000_000
_UNCOMPARED = {"format_1_fingerprint": None}


def make_plan(task: Task, asked: SweepSettings, stored: Plan | None, say: Say) -> Plan:
    """Checks everything that can be checked before Ray starts."""
    if stored:
        _check_comparable(task, asked, stored)
    old = stored or _empty_plan(task, asked)
    algorithms = _adopt_algorithms(task, asked, old, say)
    sizes = sorted({*old.sizes, *asked.sizes} or task.default_sizes())
    cells = [Cell(size, name) for size in sizes for name in algorithms]
    for cell in cells:
        task.configured(cell.algorithm, cell.size, {})
    # A command that says anything of the space says all of it.
    source = asked if asked.search or asked.fix else old
    search, fix, is_grid = list(source.search), list(source.fix), old.sampler == "grid"
    if source is old:
        Trust(asked.trust, say).admit_space(search + fix)
    spaces = search_spaces(task, algorithms, sizes[0], search, fix, is_grid)
    spaces = {name: _carried_on(name, space, old, say) for name, space in spaces.items()}
    # A finite search needs no more trials than it has settings.
    most = {name: len(grid(x)) for name, x in spaces.items() if is_grid or not x.dimensions}
    whole_grid = max(most.values()) * len(cells) if is_grid else None
    budgets = _budgets(cells, asked.num_samples or whole_grid, stored, say)
    total = sum(budgets.values())
    budgets = {cell: min(n, most.get(cell.algorithm, n)) for cell, n in budgets.items()}
    finalists = old.finalists if asked.finalists is None else asked.finalists
    plan = replace(
        old,
        eval_seeds=asked.eval_seeds or old.eval_seeds,
        searched=old.searched | {name: list(x.dimensions) for name, x in spaces.items()},
        choices=old.choices
        | {
            name: [key for key, each in space.dimensions.items() if isinstance(each, Choice)]
            for name, space in spaces.items()
        },
        budgets=budgets | {cell: n for cell, n in old.budgets.items() if cell not in budgets},
        spaces=old.spaces | spaces,
        num_samples=max(total, old.num_samples),
        search=search,
        fix=fix,
        finalists=finalists,
        finalist_seeds=asked.finalist_seeds or old.finalist_seeds or FINALIST_SEEDS,
        eval_default=asked.eval_default or old.eval_default,
        prior_settings=task.prior_settings(),
    )
    is_same = digest(plan.to_json()) == digest(old.to_json())
    return old if is_same else replace(plan, revision=old.revision + 1)


def _empty_plan(task: Task, asked: SweepSettings) -> Plan:
    return Plan(
        name=f"{task.name}-{secrets.token_hex(4)}",
        revision=0,
        task=task.name,
        task_id=task.id,
        options=task.identity(),
        results_version=RESULTS_VERSION,
        layout=task.layout(),
        variants=sorted(task.variants()),
        tuning_seeds=asked.tuning_seeds or TUNING_SEEDS,
        eval_seeds=EVAL_SEEDS,
        search_batch=asked.search_batch or SMALLEST_BATCH,
        searched={},
        choices={},
        budgets={},
        sampler=asked.sampler or "tpe",
        search_seed=asked.search_seed or 0,
        sliding=True,
    )


def _adopt_algorithms(task: Task, asked: SweepSettings, old: Plan, say: Say) -> list[str]:
    """The folder's that can be found, and then the new ones."""
    given = [
        task.adopt(x)
        for x in asked.algorithms or (() if old.budgets else task.default_algorithms())
    ]
    trust, found = Trust(asked.trust, say), []
    for name in old.algorithms:
        try:
            if name not in given:
                trust.admit_settings([name])
                task.adopt(name)
            found.append(name)
        except UserError as error:
            say(f"warning: {name} keeps its runs and gets no more, since it was not given: {error}")
    require(found or given, "none of the sweep's algorithms can be found: give them")
    return list(dict.fromkeys([*found, *given]))


def _carried_on(name: str, space: SearchSpace, old: Plan, say: Say) -> SearchSpace:
    if not old.sliding and not space.bounded:  # as format 1 searched
        space = replace(space, unused_when={})
    if name not in old.spaces:
        return (
            replace(space, format_1_fingerprint=space.fingerprint)
            if name in old.algorithms
            else space
        )
    before = old.spaces[name]
    if space.fingerprint != before.fingerprint:
        say(f"The code behind {name} has changed, so its earlier runs no longer count")
    elif digest(asdict(space) | _UNCOMPARED) != digest(asdict(before) | _UNCOMPARED):
        say(f"The search space of {name} has changed: trials inside it are kept, the rest replaced")
    return replace(space, format_1_fingerprint=before.format_1_fingerprint)


def sized_for(plan: Plan, slots: int) -> Plan:
    """With enough open trials to keep every slot busy while some wait for a slow one."""
    runs = len(plan.budgets) * plan.tuning_seeds * len(plan.variants)
    return replace(plan, search_batch=max(SMALLEST_BATCH, math.ceil(1.5 * slots / runs)))


def _budgets(
    cells: list[Cell], total: int | None, stored: Plan | None, say: Say
) -> dict[Cell, int]:
    require((total or 0) <= MAX_TRIALS, f"--num-samples is past the limit of {MAX_TRIALS:,}")
    if stored:
        usual = max(*stored.budgets.values(), stored.num_samples // len(stored.budgets))
        # With nothing to search, a cell's budget was cut to one trial.
        cut = [name for name, space in stored.spaces.items() if not space.dimensions]
        kept = {cell: n for cell, n in stored.budgets.items() if cell.algorithm not in cut}
        budgets = {cell: kept.get(cell, usual) for cell in cells}
        if added := len(budgets.keys() - stored.budgets.keys()):
            say(f"Adding {added} cell(s), each with the others' budget of {usual} trials")
    else:
        total = total or TRIALS_A_CELL * len(cells)
        require(
            total >= len(cells),
            f"--num-samples {total} is below the number of cells, {len(cells)}: each pair of a "
            "size and an algorithm needs at least one trial",
        )
        budgets = dict.fromkeys(cells, 0)
    poorest = sorted((budgets[cell], place) for place, cell in enumerate(cells))
    for _ in range((total or 0) - sum(budgets.values())):
        heapq.heapreplace(poorest, (poorest[0][0] + 1, poorest[0][1]))
    budgets |= {cells[place]: budget for budget, place in poorest}
    return budgets


def _check_comparable(task: Task, asked: SweepSettings, stored: Plan) -> None:
    options = json.loads(json.dumps(task.identity()))
    pairs: dict[str, tuple[object, ...]] = {"the task": (stored.task, task.name)}
    for name in stored.options | options:
        pairs[task.describe(name)] = tuple(
            x.get(name, "its default") for x in (stored.options, options)
        )
    pairs["the task's id"] = (stored.task_id, task.id)
    for name in ("tuning_seeds", "search_batch", "sampler", "search_seed"):
        if getattr(asked, name) is not None:
            pairs[flag(name)] = getattr(stored, name), getattr(asked, name)
    for label, (old, new) in pairs.items():
        if old != new:
            raise UserError(
                f"{label} has changed from {old} to {new}, so new results would not compare with "
                "this folder's: change it back, or choose another --out"
            )
