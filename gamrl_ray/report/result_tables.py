"""Tables of results. They rest on the evaluation runs of each cell's winner alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from gamrl_ray.report.glossary import (
    bounds_of,
    described,
    difference_bounds,
    meaning_of,
    ratio_bounds,
)
from gamrl_ray.report.statistics import (
    ANY,
    DAGGER,
    Bounds,
    Estimate,
    Values,
    differences,
    estimate,
    paired_tests,
    ratios,
    values_of,
)
from gamrl_ray.report.table import Table, Value, axis_columns, axis_values, in_words
from gamrl_ray.results.cells import ALGORITHM, Cell
from gamrl_ray.results.layout import Panel, Quantity, Ratio
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import CONTINUATIONS, Record
from gamrl_ray.storage import Json, digest


class Results:
    def __init__(self, ranking: Ranking, shows_sd: bool = False) -> None:
        self.shows_sd = shows_sd
        self.plan, self.layout = ranking.plan, ranking.plan.layout
        self.runs = {cell: ranking.evaluation_runs(cell) for cell in self.plan.cells}
        self.default_runs = {cell: ranking.default_runs(cell) for cell in self.plan.cells}
        # The rows of a table whose columns are the algorithms.
        self.conditions = self.plan.combinations(ALGORITHM)
        self.priors_differ = any(
            len({self._prior_of(run) for cell in self.plan.cells_at(x) for run in self.runs[cell]})
            > 1
            for x in self.conditions
        )
        seeds = self.plan.eval_seeds
        self.method = f"Means over {seeds} evaluation seeds, with 95% Student-t intervals."
        if shows_sd:
            self.method = f"Means over {seeds} evaluation seeds, ± their standard deviation."
        if seeds == 1:
            self.method = "One evaluation seed, so no intervals."

    def _prior_of(self, run: Record) -> str:
        settings = self.plan.space(run.setting.cell).implied | run.setting.params
        return digest([settings.get(name) for name in self.plan.prior_settings])

    def values(self, condition: Cell, algorithm: str | None, quantity: Quantity) -> Values:
        """With no algorithm, a quantity that all of them share."""
        place = condition.at({ALGORITHM: algorithm}) if algorithm else condition.without(ALGORITHM)
        return values_of(
            (x for cell in self.plan.cells_at(place) for x in self.runs[cell]), quantity
        )

    def estimate(self, values: Values, bounds: Bounds = ANY) -> Estimate:
        return estimate(values, self.plan.variants, self.plan.eval_seeds, bounds, self.shows_sd)

    def policy_notes(self) -> list[str]:
        """What some policies were given, or are measured by, and others may not be."""
        kinds: dict[str, Callable[[Mapping[str, float | None]], object]] = {
            "Twisted policies, which started from the features' automata": (
                lambda metrics: metrics.get("automaton_states")
            ),
            "Twisted policies, without automata": lambda metrics: (
                metrics.get("automaton_states") == 0
            ),
            "KL, total variation and log Z are exact, by enumeration": lambda metrics: metrics.get(
                "exact"
            ),
        }
        notes = []
        for label, holds in kinds.items():
            cells = [x for x, runs in self.runs.items() if any(holds(run.metrics) for run in runs)]
            is_all = all(
                holds(run.metrics)
                for runs in self.runs.values()
                for run in runs
                if run.status == "ok"
            )
            if cells:
                notes.append(f"{label}: {'all' if is_all else ', '.join(map(str, cells))}.")
        return notes

    def _ratio(self, condition: Cell, ratio: Ratio) -> Estimate:
        # A side with no algorithm is the other side's own, where algorithms have their own priors.
        own = (ratio.numerator[0] or ratio.denominator[0]) if self.priors_differ else None
        top, bottom = (
            self.values(condition, algorithm or own, Quantity(metric, metric))
            for algorithm, metric in (ratio.numerator, ratio.denominator)
        )
        bounds = ratio_bounds(ratio.numerator[1], ratio.denominator[1])
        return replace(
            self.estimate(ratios(top, bottom), bounds),
            published=ratio.published.get(str(condition.size)),
        )

    def ratios(self) -> Table:
        layout = self.layout
        columns = axis_columns(self.plan, ALGORITHM) | {
            each.name: each.label for each in layout.ratios
        }
        rows: list[list[Value]] = [
            [*axis_values(self.plan, x, ALGORITHM), *(self._ratio(x, y) for y in layout.ratios)]
            for x in self.conditions
        ]
        notes = [f"{self.method} Ratios are taken seed by seed. A dash is undefined or not run."]
        has_ce = any(each.label.startswith("CE") for each in layout.ratios)
        terms = ["A ratio of CEs is better for its numerator the lower it is"] * has_ce
        return Table(
            "ratios", "Ratios", columns, rows if layout.ratios else [], notes + layout.notes, terms
        )

    def panel(self, panel: Panel) -> Table:
        sources: dict[str, tuple[str, str | None, str]] = {
            metric: (label, None, metric) for label, metric in panel.references.items()
        }
        if self.priors_differ:
            sources = {
                f"{metric}_{name}": (f"{label} ({name})", name, metric)
                for label, metric in panel.references.items()
                for name in self.plan.algorithms
            }
        sources |= {name: (name, name, panel.metric) for name in self.plan.algorithms}
        by_condition = [
            {
                name: self.estimate(self.values(condition, owner, each), bounds_of(each))
                for name, (label, owner, metric) in sources.items()
                if (each := Quantity(label, metric))
            }
            for condition in self.conditions
        ]
        by_condition = [self._with_best(row, panel.metric) for row in by_condition]
        shown = [
            name for name in sources if any(row[name].mean is not None for row in by_condition)
        ]
        columns = axis_columns(self.plan, ALGORITHM) | {name: sources[name][0] for name in shown}
        rows: list[list[Value]] = [
            [*axis_values(self.plan, condition, ALGORITHM), *(row[name] for name in shown)]
            for condition, row in zip(self.conditions, by_condition, strict=True)
        ]
        terms = described(Quantity(panel.title, panel.metric), self.layout)
        return Table(panel.name, panel.title, columns, rows if shown else [], [self.method], terms)

    def quantities(self) -> list[Quantity]:
        """Those of the comparison that some run has."""
        measured = {name for runs in self.runs.values() for run in runs for name in run.metrics}
        return [each for each in self.layout.league if each.metric in measured]

    def tuning(self) -> Table:
        """Each winner beside its default setting."""
        rows: list[list[Value]] = []
        for cell in filter(self.default_runs.get, self.plan.cells):
            for each in self.quantities()[: self.layout.compared]:
                default, tuned = (values_of(x[cell], each) for x in (self.default_runs, self.runs))
                columns = [self.estimate(x, bounds_of(each)) for x in (default, tuned)]
                columns.append(self.estimate(differences(tuned, default), difference_bounds(each)))
                rows.append([*axis_values(self.plan, cell), each.label, *columns])
        names = axis_columns(self.plan) | {"quantity": "quantity"}
        names |= {"default": "default", "tuned": "tuned", "tuned_less_default": "tuned − default"}
        note = (
            f"{self.method} The difference is taken seed by seed. Tuning has made a clear "
            "difference only where its interval leaves out 0."
        )
        return Table("tuning", "Did tuning help?", names, rows, [note])

    @cached_property
    def differences(self) -> dict[tuple[Cell, Quantity], Estimate]:
        """From the baseline, with p-values that are corrected for how many of these there are."""
        baseline, pairs = self.layout.baseline, {}
        for cell in self.plan.cells:
            rivals = self.plan.cells_at(cell.at({ALGORITHM: baseline}))
            # A cell that lacks one of the baseline's axes has no one rival.
            if cell.algorithm != baseline and len(rivals) == 1:
                for each in self.quantities()[: self.layout.compared]:
                    pairs[cell, each] = differences(
                        *(values_of(self.runs[x], each) for x in (cell, *rivals))
                    )
        found = {key: self.estimate(x, difference_bounds(key[1])) for key, x in pairs.items()}
        return paired_tests(pairs, found, self.plan.variants)

    def _with_best(self, estimates: dict[str, Estimate], metric: str) -> dict[str, Estimate]:
        """Of those that are an algorithm's."""
        better = meaning_of(metric, self.layout).better
        means = {
            k: x.mean
            for k, x in estimates.items()
            if k in self.plan.algorithms and x.mean is not None
        }
        if better is None or len(set(means.values())) < 2:
            return estimates
        best = (min if better == "lower" else max)(means.values())
        return {name: replace(x, is_best=means.get(name) == best) for name, x in estimates.items()}

    def by_algorithm(self, condition: Cell, quantity: Quantity) -> dict[str, Estimate]:
        values = {name: self.values(condition, name, quantity) for name in self.plan.algorithms}
        estimates = {name: self.estimate(x, bounds_of(quantity)) for name, x in values.items()}
        return self._with_best(estimates, quantity.metric)

    def comparison(self) -> Table:
        """Each algorithm at its winning setting, and its paired difference from the baseline."""
        plan, baseline = self.plan, self.layout.baseline
        quantities = self.quantities()
        columns = axis_columns(plan)
        columns |= {column_name(each): each.label for each in quantities}
        compared = quantities[: self.layout.compared] if self.differences else []
        columns |= {f"{column_name(each)}_less_{baseline}": f"Δ {each.label}" for each in compared}
        found = {(x, y): self.by_algorithm(x, y) for x in self.conditions for y in quantities}
        first = {x: next(y for y in self.conditions if x.agrees_with(y)) for x in plan.cells}
        rows: list[list[Value]] = [
            [
                *axis_values(plan, cell),
                *(found[first[cell], each][cell.algorithm] for each in quantities),
                *(self.differences.get((cell, each), Estimate(None)) for each in compared),
            ]
            for cell in plan.cells
        ]
        budgets = " to ".join(map(str, sorted({f(plan.budgets.values()) for f in (min, max)})))
        note = f"{self.method} Each cell had {budgets} trial(s)."
        if compared:
            note += f" Δ is the difference from {baseline}, seed by seed, and {DAGGER}"
        notes = [note] + ([] if self.layout.ratios else self.layout.notes)
        terms = [text for each in quantities for text in described(each, self.layout)]
        title = "Comparison of algorithms"
        return Table("league", title, columns, rows if quantities else [], notes, terms)

    def example(self) -> list[Table]:
        """The examples of one run: the baseline's first, at the smallest size."""
        runs: list[Record] = [run for runs in self.runs.values() for run in runs if run.exhibits]
        if not runs:
            return []
        run = min(runs, key=lambda x: (x.setting.size, x.setting.algorithm != self.layout.baseline))
        setting = run.setting
        note = f"{setting.algorithm}, {in_words(self.plan, setting.cell)}, seed {setting.seed}."
        own = [self._side_by_side(each, run) for each in run.exhibits]
        return [_example_table(each, number, [note]) for number, each in enumerate(own, 1)]

    def _side_by_side(self, stored: Json, run: Record) -> Json:
        """Samples after the same prompts get a column for each algorithm."""
        if stored["title"] != CONTINUATIONS:
            return stored
        prompts, columns = [row[0] for row in stored["rows"]], {}
        for cell, runs in self.runs.items():
            is_alike = (cell.size, cell.options) == (run.setting.size, run.setting.cell.options)
            for each in (x for other in runs[:1] for x in other.exhibits if is_alike):
                if each["title"] == CONTINUATIONS and [row[0] for row in each["rows"]] == prompts:
                    columns[cell.algorithm] = [row[1] for row in each["rows"]]
        rows = list(map(list, zip(prompts, *columns.values(), strict=True)))
        return stored | {"columns": ["prompt", *columns], "rows": rows} if columns else stored


def _example_table(stored: Json, number: int, notes: list[str]) -> Table:
    columns = {str(name): str(name) for name in stored["columns"]}
    return Table(f"example_{number}", str(stored["title"]), columns, stored["rows"], notes)


def column_name(quantity: Quantity) -> str:
    return quantity.metric + (f"_over_{quantity.over}" if quantity.over else "")
