"""Making a plan, or extending a stored one."""

import heapq
import json
import math
import secrets
from dataclasses import replace

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import Choice, flag
from gamrl_ray.results.folder import Say
from gamrl_ray.results.plan import Cell, Plan
from gamrl_ray.results.records import RESULTS_VERSION
from gamrl_ray.sweep.settings import EVAL_SEEDS, TRIALS_A_CELL, TUNING_SEEDS, SweepSettings
from gamrl_ray.tasks.base import Task

SMALLEST_BATCH = 4
MAX_TRIALS = 1_000_000


def make_plan(task: Task, asked: SweepSettings, stored: Plan | None, say: Say) -> Plan:
    """Checks everything that can be checked before Ray starts."""
    if stored:
        _check_comparable(task, asked, stored)
        sizes, algorithms = [*stored.sizes, *asked.sizes], [*stored.algorithms, *asked.algorithms]
    else:
        sizes = list(asked.sizes or task.default_sizes())
        algorithms = list(asked.algorithms or task.default_algorithms())
    cells = [Cell(size, name) for size in sorted(set(sizes)) for name in dict.fromkeys(algorithms)]
    for cell in cells:
        task.configured(cell.algorithm, cell.size, {})
    searched = {name: list(task.space(name)) for name in algorithms}
    choices = {
        name: [key for key, each in task.space(name).items() if isinstance(each, Choice)]
        for name in algorithms
    }
    budgets = _budgets(cells, asked.num_samples, stored, say)
    if stored:
        eval_seeds = asked.eval_seeds or stored.eval_seeds
        plan = replace(
            stored, eval_seeds=eval_seeds, searched=searched, choices=choices, budgets=budgets
        )
        return stored if plan == stored else replace(plan, revision=stored.revision + 1)
    return Plan(
        name=f"{task.name}-{secrets.token_hex(4)}",
        revision=1,
        task=task.name,
        task_id=task.id,
        options=task.identity(),
        results_version=RESULTS_VERSION,
        layout=task.layout(),
        variants=sorted(task.variants()),
        tuning_seeds=asked.tuning_seeds or TUNING_SEEDS,
        eval_seeds=asked.eval_seeds or EVAL_SEEDS,
        search_batch=asked.search_batch or SMALLEST_BATCH,
        searched=searched,
        choices=choices,
        budgets=budgets,
    )


def sized_for(plan: Plan, slots: int) -> Plan:
    """With batches that keep every slot busy while some cells wait for their slowest run."""
    runs = len(plan.budgets) * plan.tuning_seeds * len(plan.variants)
    return replace(plan, search_batch=max(SMALLEST_BATCH, math.ceil(1.5 * slots / runs)))


def _budgets(
    cells: list[Cell], total: int | None, stored: Plan | None, say: Say
) -> dict[Cell, int]:
    require((total or 0) <= MAX_TRIALS, f"--num-samples is past the limit of {MAX_TRIALS:,}")
    if stored:
        usual = max(stored.budgets.values())
        budgets = {cell: stored.budgets.get(cell, usual) for cell in cells}
        if added := len(cells) - len(stored.budgets):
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
    return budgets | {cells[place]: budget for budget, place in poorest}


def _check_comparable(task: Task, asked: SweepSettings, stored: Plan) -> None:
    options = json.loads(json.dumps(task.identity()))
    pairs: dict[str, tuple[object, ...]] = {"the task": (stored.task, task.name)}
    for name in stored.options | options:
        pairs[task.describe(name)] = tuple(
            x.get(name, "its default") for x in (stored.options, options)
        )
    pairs["the task's id"] = (stored.task_id, task.id)
    for name in ("tuning_seeds", "search_batch"):
        pairs[flag(name)] = (getattr(stored, name), getattr(asked, name) or getattr(stored, name))
    for label, (old, new) in pairs.items():
        if old != new:
            raise UserError(
                f"{label} has changed from {old} to {new}, so new results would not compare with "
                "this folder's: change it back, or choose another --out"
            )
