"""Making a plan, or extending a stored one."""

import heapq
import math
import re
import secrets
from dataclasses import replace

from gamrl_ray.errors import UserError, require
from gamrl_ray.migrations import MIXED_RELEASES
from gamrl_ray.options import flag, parse_value
from gamrl_ray.results.cells import ALGORITHM, SIZE, Cell
from gamrl_ray.results.folder import Say
from gamrl_ray.results.layout import Layout, Objective
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import RESULTS_VERSION
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.runs.experiment import Experiment, describe
from gamrl_ray.storage import digest
from gamrl_ray.sweep.grid import Axes, cells_of, typed_axes
from gamrl_ray.sweep.neighbours import neighbours_of
from gamrl_ray.sweep.objectives import chosen_objectives
from gamrl_ray.sweep.search import LEARNING_SAMPLERS, every_setting, is_finite
from gamrl_ray.sweep.settings import (
    EVAL_SEEDS,
    FINALIST_SEEDS,
    TRIALS_A_CELL,
    TUNING_SEEDS,
    SweepSettings,
    axes_from_text,
    axis_as_text,
)
from gamrl_ray.sweep.spaces import search_spaces
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.trust import Trust

FEWEST_OPEN_RUNS = 4
MAX_TRIALS = 1_000_000
ADVICE = (
    "so new results would not compare with this folder's: change it back, or choose another --out"
)


def make_plan(
    experiment: Experiment, asked: SweepSettings, stored: Plan | None, say: Say
) -> tuple[Plan, list[Cell]]:
    """The plan, and those of its cells that can run. It checks all it can before Ray starts."""
    task, axes = experiment.task, axes_from_text(asked.grid)
    asked = _with_usual_axes(asked, axes, task.size_name)
    if stored:
        _check_same_search(task.name, asked, stored)
    old = stored or _empty_plan(experiment, asked)
    algorithms = _adopt_algorithms(experiment, asked, old, say)
    grid = _grid(experiment, algorithms, axes, stored, Trust(asked.trust, say))
    tasks = [experiment.at({axis: x}, algorithms[0]).task for axis in grid for x in grid[axis]]
    # Where the default is a file's size, the smallest file's suits them all.
    usual_sizes = min(each.default_sizes() for each in tasks or [task])
    sizes = sorted({*old.sizes, *asked.sizes} or usual_sizes)
    if stored:
        _check_same_tasks(experiment, stored, algorithms)
    cells = cells_of(experiment, sizes, algorithms, grid, say)

    # A command that says anything of the space says all of it.
    source = asked if asked.search or asked.fix else old
    search, fix, is_grid = list(source.search), list(source.fix), old.sampler == "grid"
    if source is old:
        Trust(asked.trust, say).admit_space(search + fix)
    spaces = search_spaces(experiment, cells, search, fix, is_grid)
    spaces = {name: _carried_on(name, x, old.spaces.get(name), say) for name, x in spaces.items()}

    # A finite search needs no more trials than it has settings.
    most = {k: len(every_setting(x)) for k, x in spaces.items() if is_grid or is_finite(x)}
    whole_grid = max(most.values()) * len(cells) if is_grid else None
    budgets = _budgets(cells, asked.num_samples or whole_grid, stored, say)
    total = sum(budgets.values())
    for cell in (each for each in cells if str(each.without(SIZE)) in most):
        name = str(cell.without(SIZE))
        # A stored search may have repeated itself, and its winner may be any of its trials.
        is_same = cell in old.budgets and spaces[name].is_same_as(old.space(cell))
        budgets[cell] = max(min(budgets[cell], most[name]), old.budgets[cell] if is_same else 0)
    tasks = list(
        {id(x): x.task for x in (experiment.at(x.options, x.algorithm) for x in cells)}.values()
    )
    layout = _joint_layout([each.layout() for each in tasks], stored)
    added = [x for x in cells if x not in old.budgets and old.sampler in LEARNING_SAMPLERS]
    plan = replace(
        old,
        layout=layout,
        chosen_objectives=_objectives(asked, layout, stored),
        neighbours=old.neighbours | {str(x): neighbours_of(x, cells, old.budgets) for x in added},
        variants=old.variants
        or (sorted(tasks[0].variants()) if _shares_variants(tasks, grid) else [""]),
        eval_seeds=asked.eval_seeds or old.eval_seeds,
        budgets=budgets | {cell: n for cell, n in old.budgets.items() if cell not in budgets},
        spaces=old.spaces | spaces,
        grid=grid,
        num_samples=max(total, old.num_samples),
        search=search,
        fix=fix,
        finalists=old.finalists if asked.finalists is None else asked.finalists,
        finalist_seeds=asked.finalist_seeds or old.finalist_seeds or FINALIST_SEEDS,
        eval_default=asked.eval_default or old.eval_default,
        prior_settings=experiment.tuning("prior"),
    )
    is_same = digest(plan.to_json()) == digest(old.to_json())
    return old if is_same else replace(plan, revision=old.revision + 1), cells


def _with_usual_axes(
    asked: SweepSettings, axes: dict[str, list[str]], size_name: str
) -> SweepSettings:
    """Moves sizes and algorithms that were given by --grid out of `axes`."""
    sizes = [parse_value(x, int) for name in (SIZE, size_name) for x in axes.pop(name, [])]
    # A comma separates names, but not the settings in brackets after one.
    listed = (re.split(r",(?![^(]*\))", x) if isinstance(x, str) else [x] for x in asked.algorithms)
    algorithms = *(each for names in listed for each in names), *axes.pop(ALGORITHM, [])
    return replace(asked, sizes=(*asked.sizes, *sizes), algorithms=algorithms)


def _empty_plan(experiment: Experiment, asked: SweepSettings) -> Plan:
    task = experiment.task
    return Plan(
        name=f"{task.name}-{secrets.token_hex(4)}",
        revision=0,
        task=task.name,
        task_id=task.id,
        options=task.identity(),
        results_version=RESULTS_VERSION,
        layout=task.layout(),
        variants=[],
        tuning_seeds=asked.tuning_seeds or TUNING_SEEDS,
        eval_seeds=EVAL_SEEDS,
        search_batch=asked.search_batch or FEWEST_OPEN_RUNS,
        sampler=asked.sampler or "tpe",
        search_seed=asked.search_seed or 0,
    )


def _adopt_algorithms(
    experiment: Experiment, asked: SweepSettings, old: Plan, say: Say
) -> list[str]:
    """The folder's that can be found, and then the new ones."""
    defaults = () if old.budgets else experiment.task.default_algorithms()
    given = [experiment.adopt(each) for each in asked.algorithms or defaults]
    trust, found = Trust(asked.trust, say), []
    for name in old.algorithms:
        try:
            if name not in given:
                trust.admit_settings([name])
                experiment.adopt(name)
            found.append(name)
        except UserError as error:
            say(f"warning: {name} keeps its runs and gets no more, since it was not given: {error}")
    require(found or given, "none of the sweep's algorithms can be found: give them")
    return list(dict.fromkeys([*found, *given]))


def _grid(
    experiment: Experiment,
    algorithms: list[str],
    asked: dict[str, list[str]],
    stored: Plan | None,
    trust: Trust,
) -> Axes:
    """The folder's values, and then the new ones."""
    grid = typed_axes(experiment, algorithms, asked)
    if stored is None:
        return grid
    for axis in grid.keys() - stored.grid.keys():
        raise UserError(f"this folder's sweep has no axis {axis}: choose another --out")
    unnamed = {k: [str(x) for x in v if x not in grid.get(k, [])] for k, v in stored.grid.items()}
    trust.admit_options(unnamed)
    return {k: list(dict.fromkeys([*v, *grid.get(k, [])])) for k, v in stored.grid.items()}


def _shares_variants(tasks: list[Task], grid: Axes) -> bool:
    """False where the variants, such as motifs, are the values of an axis."""
    values = {str(value) for each in grid.values() for value in each}
    return not any(len(task.variants()) == 1 and task.variants()[0] in values for task in tasks)


def _joint_layout(layouts: list[Layout], stored: Plan | None) -> Layout:
    """Of tasks that differ along the axes. They must search on the same figure."""
    first, *others = layouts
    for other in others:
        require(
            other.objective == first.objective,
            f"some cells would search on {first.objective.label} and others on "
            f"{other.objective.label}: give each a sweep of its own",
        )
        first = first.joined(other)
    is_mixed = stored and stored.results_version != RESULTS_VERSION
    return replace(first, notes=[*first.notes, MIXED_RELEASES]) if is_mixed else first


def _objectives(asked: SweepSettings, layout: Layout, stored: Plan | None) -> list[Objective]:
    chosen = chosen_objectives(asked.objective, layout)
    if stored is None:
        return chosen
    old, new = (axis_as_text(x) for x in (stored.objectives, chosen or [layout.own_objective]))
    require(
        not asked.objective or old == new, f"--objective has changed from {old} to {new}, {ADVICE}"
    )
    return stored.chosen_objectives


def _carried_on(name: str, space: SearchSpace, before: SearchSpace | None, say: Say) -> SearchSpace:
    if before is None:
        return space
    if space.fingerprint != before.fingerprint:
        say(f"The code behind {name} has changed, so its earlier runs no longer count")
    elif not space.is_same_as(before):
        say(f"The search space of {name} has changed: trials inside it are kept, the rest replaced")
    return replace(space, task_id=before.task_id or space.task_id)


def sized_for(plan: Plan, slots: int) -> Plan:
    """With enough open trials to keep every slot busy while some wait for a slow one.

    No more than that, since a trial learns only from those that have ended.
    """
    runs = len(plan.budgets) * plan.tuning_seeds * len(plan.variants)
    open_runs = max(FEWEST_OPEN_RUNS, 1.5 * slots)
    return replace(plan, search_batch=math.ceil(open_runs / runs))


def _budgets(
    cells: list[Cell], total: int | None, stored: Plan | None, say: Say
) -> dict[Cell, int]:
    require((total or 0) <= MAX_TRIALS, f"--num-samples is past the limit of {MAX_TRIALS:,}")
    if stored:
        usual = max(*stored.budgets.values(), stored.num_samples // len(stored.budgets))
        # A budget that was cut to the number of its cell's settings may be able to grow now.
        kept = {cell: n for cell, n in stored.budgets.items() if not _is_exhausted(stored, cell)}
        budgets = {cell: kept.get(cell, usual) for cell in cells}
        if added := len(budgets.keys() - stored.budgets.keys()):
            say(f"Adding {added} cell(s), each with the others' budget of {usual} trials")
    else:
        total = total or TRIALS_A_CELL * len(cells)
        require(
            total >= len(cells),
            f"--num-samples {total} is below the number of cells, {len(cells)}: each needs at "
            "least one trial",
        )
        budgets = dict.fromkeys(cells, 0)
    poorest = sorted((budgets[cell], place) for place, cell in enumerate(cells))
    for _ in range((total or 0) - sum(budgets.values())):
        heapq.heapreplace(poorest, (poorest[0][0] + 1, poorest[0][1]))
    budgets |= {cells[place]: budget for budget, place in poorest}
    return budgets


def _is_exhausted(plan: Plan, cell: Cell) -> bool:
    space = plan.space(cell)
    return is_finite(space) and len(every_setting(space)) <= plan.budgets[cell]


def _check_same_search(task_name: str, asked: SweepSettings, stored: Plan) -> None:
    require(
        stored.can_be_extended,
        "this sweep is too old to carry on, though its tables and models still open: choose "
        "another --out, and compare the two with `gamrl tables A B`",
    )
    require(task_name == stored.task, f"the task has changed from {stored.task}, {ADVICE}")
    for name in ("tuning_seeds", "search_batch", "sampler", "search_seed"):
        old, new = getattr(stored, name), getattr(asked, name)
        require(new in (None, old), f"{flag(name)} has changed from {old} to {new}, {ADVICE}")


def _check_same_tasks(experiment: Experiment, stored: Plan, algorithms: list[str]) -> None:
    cells = [cell for cell in stored.cells if cell.algorithm in algorithms]
    pairs = {experiment.at(x.options, x.algorithm): stored.space(x).options for x in cells}
    for own, options in (pairs or {experiment: None}).items():
        for name, (old, new) in own.changes_from(options or stored.options).items():
            raise UserError(f"{describe(name)} has changed from {old} to {new}, {ADVICE}")
