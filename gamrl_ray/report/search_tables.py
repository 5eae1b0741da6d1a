"""Tables of what the search tried and found."""

import math
from collections import Counter, defaultdict
from statistics import median

from gamrl_ray.report.table import Table, Value
from gamrl_ray.results.plan import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.storage import Json

# CSV files keep the first name.
TRIALS = {"proposals": "trials"}


def _cell_columns(ranking: Ranking) -> dict[str, str]:
    return {"size": ranking.plan.layout.size_label, "algorithm": "algorithm"}


def _finished(ranking: Ranking, cell: Cell) -> list[int]:
    return [n for n in range(ranking.plan.budgets[cell]) if ranking.is_finished(cell, n)]


def best_so_far(ranking: Ranking) -> Table:
    plan, rows = ranking.plan, []
    for cell, budget in plan.budgets.items():
        winner = ranking.winner(cell)
        evaluations = len(plan.replicates(cell.size, "eval"))
        row: list[Value] = [
            *(cell.size, cell.algorithm, f"{len(_finished(ranking, cell))}/{budget}"),
            f"{len(ranking.evaluation_runs(cell))}/{evaluations}",
            *((winner.score, winner.params["lr"]) if winner else (None, None)),
        ]
        rows.append(row)
    columns = {"proposals": "trials", "evaluated": "evaluated"}
    columns |= {"score": plan.layout.objective.label, "lr": "lr"}
    return Table("progress", "Best so far", _cell_columns(ranking) | columns, rows)


def winners(ranking: Ranking) -> Table:
    plan, rows = ranking.plan, []
    names = list(dict.fromkeys(name for names in plan.searched.values() for name in names))
    for cell in plan.budgets:
        row: list[Value] = [cell.size, cell.algorithm]
        if winner := ranking.winner(cell):
            row += [winner.score, winner.trial, *map(winner.params.get, names)]
        rows.append(row if winner else row + [None] * (2 + len(names)))
    columns = {"score": plan.layout.objective.label, "proposal": "trial"}
    columns = _cell_columns(ranking) | columns | {name: name for name in names}
    note = "Scores are on the tuning seeds. Trial 0 is the default setting."
    return Table("winners", "Winning settings", columns, rows, [note])


def counts(ranking: Ranking) -> Table:
    rows: list[list[Value]] = []
    for cell in ranking.plan.budgets:
        evaluations = ranking.evaluation_runs(cell)
        statuses = Counter(run.status for run in ranking.search_runs(cell) + evaluations)
        unusable = {run.setting.seed for run in evaluations if run.status != "ok"}
        seeds = len({run.setting.seed for run in evaluations} - unusable)
        rows.append(
            [
                *(cell.size, cell.algorithm, len(_finished(ranking, cell))),
                *(ranking.plan.tuning_seeds, seeds),
                *(statuses["pruned"], statuses["diverged"], statuses["failed"]),
            ]
        )
    names = ["proposals", "tuning_seeds", "eval_seeds", "pruned", "diverged", "failed"]
    columns = _cell_columns(ranking) | {name: name.replace("_", " ") for name in names} | TRIALS
    return Table("counts", "Runs", columns, rows)


def by_choice(ranking: Ranking) -> Table:
    """The objective by each value of the settings that take only a few, such as the swap test."""
    plan, rows = ranking.plan, []
    for cell in plan.budgets:
        for name in plan.choices[cell.algorithm]:
            groups = defaultdict(list)
            for number in _finished(ranking, cell):
                groups[ranking.trial(cell, number)[0].setting.params[name]].append(number)
            for value, numbers in sorted(groups.items()):
                losses = [ranking.loss(cell, number) for number in numbers]
                scores = [ranking.sign * x for x in (min(losses), median(losses))]
                pruned = sum(
                    any(run.status == "pruned" for run in ranking.trial(cell, number))
                    for number in numbers
                )
                row: list[Value] = [cell.size, cell.algorithm, name, str(value)]
                row += [len(numbers), pruned]
                rows.append(row + [score if math.isfinite(score) else None for score in scores])
    names = ["setting", "value", "proposals", "pruned", "best", "median"]
    note = (
        "On the tuning seeds. A pruned run counts with the best value that it had reached. The "
        "search varies all settings at once, so this is not a controlled comparison."
    )
    columns = _cell_columns(ranking) | {name: name for name in names} | TRIALS
    return Table("choices", f"By setting: {plan.layout.objective.label}", columns, rows, [note])


def problems(ranking: Ranking) -> Table:
    """Why runs failed or diverged, and what the evaluation runs warn of."""
    tally: Counter[tuple[int, str, str, str]] = Counter()
    for run in ranking.runs():
        cell = run.setting.size, run.setting.algorithm
        if run.error:
            tally[*cell, run.status, run.reason] += 1
        if run.setting.phase == "eval":
            tally.update((*cell, "warning", warning) for warning in run.warnings)
    columns = _cell_columns(ranking) | {"kind": "kind", "message": "message", "runs": "runs"}
    return Table("problems", "Problems", columns, [[*key, runs] for key, runs in tally.items()])


def version_notes(ranking: Ranking) -> list[str]:
    """Says which cells rest on runs from before a correction, if others do not."""
    versions = {
        cell: {
            run.results_version
            for run in ranking.search_runs(cell) + ranking.evaluation_runs(cell)
            if run.status != "failed"
        }
        for cell in ranking.plan.budgets
    }
    found = sorted(set().union(*versions.values()))
    if len(found) < 2:
        return []
    places = "; ".join(
        f"version {version} in {', '.join(str(c) for c in versions if version in versions[c])}"
        for version in found
    )
    return [
        f"Mixed results versions: {places}. Corrections between versions alter results, so these "
        "runs do not strictly compare. runs.csv has each run's version."
    ]


def every_run(ranking: Ranking) -> Table:
    runs = ranking.runs()
    fixed = ["run_id", "phase", "size", "algorithm", "seed", "lr", "status", "seconds"]
    cells: list[Json] = [
        run.metrics
        | run.setting.params
        | vars(run.setting)
        | {"run_id": run.run_id, "status": run.status, "seconds": run.seconds}
        | {"results_version": run.results_version}
        for run in runs
    ]
    params = sorted({name for run in runs for name in run.setting.params})
    metrics = sorted({name for run in runs for name in run.metrics})
    columns = {name: name for name in [*fixed, "proposal", "variant", *params, *metrics]}
    columns["results_version"] = "results_version"
    return Table(
        "runs", "Every run", columns, [[row.get(name) for name in columns] for row in cells]
    )
