"""Tables of what the search tried and found."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median

from gamrl_ray.options import Choice
from gamrl_ray.report.table import Table, Value, axis_columns, axis_values
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import CPU_SECONDS
from gamrl_ray.storage import Json

Importances = Mapping[Cell, Mapping[str, float]]
# CSV files keep the first name.
TRIALS = {"proposals": "trials"}


def best_so_far(ranking: Ranking) -> Table:
    plan, rows = ranking.plan, []
    for cell, budget in plan.budgets.items():
        winner = ranking.winner(cell)
        evaluations = plan.eval_seeds * len(plan.variants)
        row: list[Value] = [
            *(*axis_values(ranking.plan, cell), f"{len(ranking.finished(cell))}/{budget}"),
            f"{len(ranking.evaluation_runs(cell))}/{evaluations}",
            *((winner.score, winner.params["lr"]) if winner else (None, None)),
        ]
        rows.append(row)
    columns = {"proposals": "trials", "evaluated": "evaluated"}
    columns |= {"score": plan.objective.label, "lr": "lr"}
    return Table("progress", "Best so far", axis_columns(ranking.plan) | columns, rows)


def winners(ranking: Ranking) -> Table:
    plan, rows = ranking.plan, []
    names = plan.searched
    for cell in plan.cells:
        row, space = axis_values(plan, cell), plan.space(cell)
        if winner := ranking.winner(cell):
            own = space.searched(winner.params)
            idle = space.dimensions.keys() - own.keys()
            values = winner.params | own | dict.fromkeys(idle)
            row += [winner.score, winner.trial, *map(values.get, names)]
        rows.append(row if winner else row + [None] * (2 + len(names)))
    columns = {"score": plan.objective.label, "proposal": "trial"}
    columns = axis_columns(ranking.plan) | columns | {name: name for name in names}
    note = "Scores are on the tuning seeds. A dash is a setting that has no effect there."
    if plan.sampler != "grid":
        note += " Trial 0 is the default setting, or the nearest to it in the search space."
    return Table("winners", "Winning settings", columns, rows, [note])


def front(ranking: Ranking) -> Table:
    plan, rows = ranking.plan, []
    for cell in plan.cells if len(plan.objectives) > 1 else ():
        for number in ranking.front(cell):
            losses = zip(plan.objectives, ranking.losses(cell, number), strict=True)
            own = plan.space(cell).searched(ranking.params(cell, number) or {})
            row: list[Value] = [*axis_values(plan, cell), number]
            rows.append([*row, *(x.sign * y for x, y in losses), *map(own.get, plan.searched)])
    columns = axis_columns(plan) | {"proposal": "trial"}
    columns |= {x.metric: x.label for x in plan.objectives} | {x: x for x in plan.searched}
    note = (
        "The trials that no other in their cell beats on one objective and matches on the rest. "
        f"Scores are on the tuning seeds. The winner is the best by {plan.objective.label}."
    )
    return Table("front", "The Pareto front", columns, rows, [note])


def counts(ranking: Ranking) -> Table:
    rows: list[list[Value]] = []
    for cell in ranking.plan.cells:
        evaluations = ranking.evaluation_runs(cell)
        statuses = Counter(run.status for run in ranking.runs(cell))
        unusable = {run.setting.seed for run in evaluations if run.status != "ok"}
        seeds = len({run.setting.seed for run in evaluations} - unusable)
        rows.append(
            [
                *(*axis_values(ranking.plan, cell), len(ranking.finished(cell))),
                *(ranking.plan.tuning_seeds, seeds),
                *(statuses["pruned"], statuses["diverged"], statuses["failed"]),
            ]
        )
    names = ["proposals", "tuning_seeds", "eval_seeds", "pruned", "diverged", "failed"]
    columns = axis_columns(ranking.plan) | {name: name.replace("_", " ") for name in names} | TRIALS
    return Table("counts", "Runs", columns, rows)


def by_choice(ranking: Ranking) -> Table:
    """The objective by each value of the settings that take only a few, such as the swap test."""
    plan, rows = ranking.plan, []
    for cell in plan.cells:
        space = plan.space(cell)
        for name in (name for name, x in space.dimensions.items() if isinstance(x, Choice)):
            groups = defaultdict(list)
            for number in ranking.finished(cell):
                values = space.searched(ranking.params(cell, number) or {})
                if name in values:
                    groups[values[name]].append(number)
            for value, numbers in sorted(groups.items()):
                losses = [ranking.loss(cell, number) for number in numbers]
                scores = [ranking.sign * x for x in (min(losses), median(losses))]
                pruned = sum(
                    any(run.status == "pruned" for run in ranking.trial(cell, number))
                    for number in numbers
                )
                row: list[Value] = [*axis_values(plan, cell), name, str(value)]
                row += [len(numbers), pruned]
                rows.append(row + [score if math.isfinite(score) else None for score in scores])
    names = ["setting", "value", "proposals", "pruned", "best", "median"]
    note = (
        "On the tuning seeds. A pruned run counts with the best value that it had reached. The "
        "search varies all settings at once, so this is not a controlled comparison."
    )
    columns = axis_columns(ranking.plan) | {name: name for name in names} | TRIALS
    return Table("choices", f"By setting: {plan.objective.label}", columns, rows, [note])


def problems(ranking: Ranking) -> Table:
    """Why runs failed or diverged, and what the evaluation runs warn of."""
    counts: Counter[tuple[Value, ...]] = Counter()
    for run in ranking.runs():
        cell = axis_values(ranking.plan, run.setting.cell)
        if run.error:
            counts[*cell, run.status, run.reason] += 1
        if run.setting.phase == "eval":
            counts.update((*cell, "warning", warning) for warning in run.warnings)
    columns = axis_columns(ranking.plan) | {"kind": "kind", "message": "message", "runs": "runs"}
    return Table("problems", "Problems", columns, [[*key, runs] for key, runs in counts.items()])


def partial_mark(ranking: Ranking) -> str:
    """For titles. It is empty once every planned run has ended, and every evaluation well."""
    plan, ended, total = ranking.plan, len(ranking.runs()), ranking.planned_runs()
    evaluated = sum(x.status == "ok" for cell in plan.cells for x in ranking.evaluation_runs(cell))
    planned = len(plan.budgets) * plan.eval_seeds * len(plan.variants)
    if ended >= total and evaluated >= planned:
        return ""
    return f" (partial: {ended} of {total} runs ended, {evaluated} of {planned} evaluated)"


def importance(ranking: Ranking, found: Importances) -> Table:
    rows: list[list[Value]] = [
        [*axis_values(ranking.plan, cell), name, share]
        for cell, shares in found.items()
        for name, share in shares.items()
    ]
    columns = axis_columns(ranking.plan) | {"setting": "setting", "importance": "importance"}
    note = (
        "By Optuna's PED-ANOVA: how much each setting tells a cell's best quarter of trials from "
        "the rest. A cell's shares sum to 1. With a few dozen trials they are only a rough guide."
    )
    return Table("importances", "Importance of the settings", columns, rows, [note])


def every_run(ranking: Ranking) -> Table:
    plan, cells = ranking.plan, list[Json]()
    for cell in plan.cells:
        space = plan.space(cell)
        # A run from before a setting was searched had the task's own value of it.
        implied = {k: v for k, v in space.implied.items() if k in space.dimensions}
        for role, runs in ranking.roles(cell).items():
            for run in runs:
                own = {
                    name: getattr(run, name)
                    for name in ("run_id", "status", "seconds", CPU_SECONDS, "results_version")
                }
                cells.append(
                    run.metrics
                    | implied
                    | run.setting.params
                    | run.setting.axes
                    | vars(run.setting)
                    | own
                    | {"role": role}
                )
    runs = ranking.runs()
    params = {name for run in runs for name in run.setting.params}.union(plan.searched)
    metrics = sorted({name for run in runs for name in run.metrics})
    names = ["run_id", "phase", "size", "algorithm", "seed", "lr", "status", "seconds", "proposal"]
    names += ["variant", *plan.grid, *sorted(params), *metrics, "results_version", "role"]
    names += [each.metric for each in plan.objectives]
    columns = {name: name for name in names}
    return Table("runs", "Every run", columns, [[row.get(x) for x in columns] for row in cells])
