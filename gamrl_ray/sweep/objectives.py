"""From --objective to the figures that a sweep searches on."""

from collections.abc import Sequence

from gamrl_ray.errors import require
from gamrl_ray.report.glossary import meaning_of
from gamrl_ray.results.layout import Layout, Objective
from gamrl_ray.results.records import CPU_SECONDS
from gamrl_ray.sweep.grid import nearest
from gamrl_ray.sweep.settings import split_at_commas


def chosen_objectives(requests: Sequence[str], layout: Layout) -> list[Objective]:
    """Empty where they ask for no more than the task's own."""
    chosen = [_objective(text, layout) for each in requests for text in split_at_commas(each)]
    metrics = {each.metric for each in chosen}
    require(len(metrics) == len(chosen), "--objective names a figure twice")
    return [] if chosen == [layout.own_objective] else chosen


def _objective(text: str, layout: Layout) -> Objective:
    direction, name = (text[:3], text[4:]) if text.startswith(("min:", "max:")) else (None, text)
    shown = (*layout.curves, *layout.league, layout.objective)
    labels = {each.metric: each.title for each in layout.panels}
    labels |= {x.metric: x.label for x in shown if not x.over} | {CPU_SECONDS: "CPU seconds"}
    allowed = [*(labels if layout.searchable is None else layout.searchable), CPU_SECONDS]
    require(
        name in allowed or name not in labels,
        f"--objective: {name} rests on test data or does not judge a policy, so it cannot steer a "
        f"search; these can: {', '.join(dict.fromkeys(allowed))}",
    )
    require(name in allowed, f"--objective: unknown figure {name!r}{nearest(name, allowed)}")
    better = meaning_of(name, layout).better
    require(direction or better, f"--objective: say min:{name} or max:{name}")
    minimise = direction == "min" if direction else better == "lower"
    return Objective(labels.get(name, name), name, minimise)
