"""Tables of results. They rest on the evaluation runs of each cell's winner alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from gamrl_ray.report.statistics import Estimate, Values, differences, estimate, ratios, values_of
from gamrl_ray.report.table import Table, Value
from gamrl_ray.results.layout import Panel, Quantity, Ratio
from gamrl_ray.results.plan import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record
from gamrl_ray.storage import Json, digest


class Results:
    def __init__(self, ranking: Ranking) -> None:
        self.plan, self.layout = ranking.plan, ranking.plan.layout
        self.runs = {cell: ranking.evaluation_runs(cell) for cell in self.plan.budgets}
        self.default_runs = {cell: ranking.default_runs(cell) for cell in self.plan.budgets}
        priors = {
            (cell.size, digest([self._setting(run, name) for name in self.plan.prior_settings]))
            for cell, runs in self.runs.items()
            for run in runs
        }
        self.priors_differ = len(priors) > len({size for size, _ in priors})
        seeds = self.plan.eval_seeds
        self.method = f"Means over {seeds} evaluation seeds, with 95% Student-t intervals."
        if seeds == 1:
            self.method = "One evaluation seed, so no intervals."

    def _setting(self, run: Record, name: str) -> object:
        space = self.plan.spaces.get(run.setting.algorithm)
        return ((space.implied if space else {}) | run.setting.params).get(name)

    def values(self, size: int, algorithm: str | None, quantity: Quantity) -> Values:
        """With no algorithm, a quantity that all of them share."""
        names = [algorithm] if algorithm else self.plan.algorithms
        runs = (run for name in names for run in self.runs.get(Cell(size, name), []))
        return values_of(runs, quantity)

    def estimate(self, values: Values) -> Estimate:
        return estimate(values, self.plan.variants, self.plan.eval_seeds)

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

    def _ratio(self, size: int, ratio: Ratio) -> Estimate:
        # A side with no algorithm is the other side's own, where algorithms have their own priors.
        own = (ratio.numerator[0] or ratio.denominator[0]) if self.priors_differ else None
        top, bottom = (
            self.values(size, algorithm or own, Quantity(metric, metric))
            for algorithm, metric in (ratio.numerator, ratio.denominator)
        )
        return replace(self.estimate(ratios(top, bottom)), published=ratio.published.get(str(size)))

    def ratios(self) -> Table:
        layout = self.layout
        columns = {"size": layout.size_label} | {each.name: each.label for each in layout.ratios}
        rows: list[list[Value]] = [
            [size, *(self._ratio(size, ratio) for ratio in layout.ratios)]
            for size in self.plan.sizes
        ]
        notes = [f"{self.method} Ratios are taken seed by seed. A dash is undefined or not run."]
        return Table(
            "ratios", "Ratios", columns, rows if layout.ratios else [], notes + layout.notes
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
        sizes = self.plan.sizes
        estimates = {
            name: [
                self.estimate(self.values(size, algorithm, Quantity(label, metric)))
                for size in sizes
            ]
            for name, (label, algorithm, metric) in sources.items()
        }
        shown = [
            name for name, column in estimates.items() if any(x.mean is not None for x in column)
        ]
        columns = {"size": self.layout.size_label} | {name: sources[name][0] for name in shown}
        rows = [list(row) for row in zip(sizes, *(estimates[name] for name in shown), strict=True)]
        return Table(panel.name, panel.title, columns, rows if shown else [], [self.method])

    def quantities(self) -> list[Quantity]:
        """Those of the comparison that some run has."""
        measured = {name for runs in self.runs.values() for run in runs for name in run.metrics}
        return [each for each in self.layout.league if each.metric in measured]

    def tuning(self) -> Table:
        """Each winner beside its default setting."""
        rows: list[list[Value]] = []
        for cell in filter(self.default_runs.get, self.plan.budgets):
            for each in self.quantities()[: self.layout.compared]:
                default, tuned = (values_of(x[cell], each) for x in (self.default_runs, self.runs))
                columns = map(self.estimate, (default, tuned, differences(tuned, default)))
                rows.append([cell.size, cell.algorithm, each.label, *columns])
        names = {"size": self.layout.size_label, "algorithm": "algorithm", "quantity": "quantity"}
        names |= {"default": "default", "tuned": "tuned", "tuned_less_default": "tuned − default"}
        note = (
            f"{self.method} The difference is taken seed by seed. Tuning has made a clear "
            "difference only where its interval leaves out 0."
        )
        return Table("tuning", "Did tuning help?", names, rows, [note])

    def comparison(self) -> Table:
        """Each algorithm at its winning setting, and its paired difference from the baseline."""
        plan, baseline = self.plan, self.layout.baseline
        quantities = self.quantities()
        columns = {"size": self.layout.size_label, "algorithm": "algorithm"}
        columns |= {column_name(each): each.label for each in quantities}
        has_rivals = {baseline} < set(plan.algorithms)
        compared = quantities[: self.layout.compared] if has_rivals else []
        columns |= {f"{column_name(each)}_less_{baseline}": f"Δ {each.label}" for each in compared}
        rows = []
        for cell in plan.budgets:
            own = {each: self.values(cell.size, cell.algorithm, each) for each in quantities}
            row: list[Value] = [cell.size, cell.algorithm, *map(self.estimate, own.values())]
            for each in compared:
                paired = differences(own[each], self.values(cell.size, baseline, each))
                row.append(Estimate(None) if cell.algorithm == baseline else self.estimate(paired))
            rows.append(row)
        budgets = " to ".join(map(str, sorted({f(plan.budgets.values()) for f in (min, max)})))
        note = f"{self.method} Each cell had {budgets} trial(s)."
        if compared:
            note += f" Δ is the difference from {baseline}, seed by seed."
        notes = [note] + ([] if self.layout.ratios else self.layout.notes)
        return Table(
            "league", "Comparison of algorithms", columns, rows if quantities else [], notes
        )

    def example(self) -> list[Table]:
        """The examples of one run: the baseline's first, at the smallest size."""
        runs: list[Record] = [run for runs in self.runs.values() for run in runs if run.exhibits]
        if not runs:
            return []
        run = min(runs, key=lambda x: (x.setting.size, x.setting.algorithm != self.layout.baseline))
        setting = run.setting
        note = (
            f"{setting.algorithm}, {self.layout.size_label} = {setting.size}, seed {setting.seed}."
        )
        return [_example_table(each, number, [note]) for number, each in enumerate(run.exhibits, 1)]


def _example_table(exhibit: Json, number: int, notes: list[str]) -> Table:
    columns = {str(name): str(name) for name in exhibit["columns"]}
    return Table(f"example_{number}", str(exhibit["title"]), columns, exhibit["rows"], notes)


def column_name(quantity: Quantity) -> str:
    return quantity.metric + (f"_over_{quantity.over}" if quantity.over else "")
