"""The report's opening: what was run and what was found, in sentences made from the records."""

from collections import Counter

from gamrl_ray.report.glossary import meaning_of
from gamrl_ray.report.result_tables import Results
from gamrl_ray.report.statistics import SIGNIFICANCE
from gamrl_ray.report.table import in_words, number, parts
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def what_was_run(ranking: Ranking) -> str:
    plan, statuses = ranking.plan, Counter(run.status for run in ranking.runs())
    sizes = _listed([f"{size:,}" for size in plan.sizes])
    axes = "".join(f", {name} = {_listed([*map(str, x)])}" for name, x in plan.grid.items())
    trials = sum(len(ranking.finished(cell)) for cell in plan.cells)
    text = (
        f"This sweep trains {_listed(plan.algorithms)} on the {plan.task} task, at "
        f"{plan.layout.size_label} = {sizes}{axes}. It tried {trials:,} settings in all, and "
        f"chose each cell's by {plan.objective.label} on {plan.tuning_seeds} tuning "
        f"seed(s). The results are those winners' on {plan.eval_seeds} other seed(s)."
    )
    if lost := [f"{statuses[x]} {x}" for x in ("diverged", "failed") if statuses[x]]:
        text += f" Of the runs, {_listed(lost)}."
    return text


def what_was_found(results: Results) -> list[str]:
    if not (quantities := results.quantities()):
        return ["No evaluation run has ended well yet."]
    main, plan, layout = quantities[0], results.plan, results.layout
    better, sentences = meaning_of(main.metric, layout).better, []
    for condition in dict.fromkeys([results.conditions[0], results.conditions[-1]]):
        estimates = results.by_algorithm(condition, main)
        means = {name: x.mean for name, x in estimates.items() if x.mean is not None}
        ranked = sorted(means, key=means.__getitem__, reverse=better == "higher")
        shown = ranked if len(ranked) <= 3 else [*ranked[:2], ranked[-1]]
        figures = [f"{' '.join(parts(estimates[name]))} for {name}" for name in shown]
        if figures:
            order = f" ({better} is better)" if better else ""
            some = "" if shown == ranked else ", the first two and the last"
            where = f"At {in_words(plan, condition)}"
            sentences.append(f"{where}, {main.label}{order} is {_listed(figures)}{some}.")
    unmoved = [
        str(cell)
        for cell, runs in results.runs.items()
        if runs and all(run.metrics.get("best_step") == 0 for run in runs)
    ]
    if unmoved:
        sentences.append(f"In {_listed(unmoved)}, no update helped, so π is what it started as.")
    return [" ".join(sentences), *_clear_differences(results)]


def _clear_differences(results: Results) -> list[str]:
    tested = {key: x for key, x in results.differences.items() if x.p is not None}
    if not tested:
        return []
    clear: dict[Cell, list[str]] = {}
    for (cell, quantity), found in tested.items():
        if found.is_clear and found.mean is not None:
            clear.setdefault(cell, []).append(f"Δ {quantity.label} = {number(found.mean)}")
    test = f"Holm's correction for {len(tested)} comparison(s) at the {SIGNIFICANCE:.0%} level"
    baseline, plan = results.layout.baseline, results.plan
    if not clear:
        return [f"No difference from {baseline} survives {test}."]
    named = [f"{x.algorithm} at {in_words(plan, x)} ({', '.join(y)})" for x, y in clear.items()]
    return [f"These differences from {baseline} survive {test}: {_listed(named)}."]
