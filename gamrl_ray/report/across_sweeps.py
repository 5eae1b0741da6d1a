"""Several sweeps in one table, each against the first."""

from statistics import fmean

from gamrl_ray.errors import require
from gamrl_ray.report.glossary import bounds_of, described, difference_bounds
from gamrl_ray.report.result_tables import Results, column_name
from gamrl_ray.report.search_tables import partial_mark
from gamrl_ray.report.statistics import (
    DAGGER,
    Estimate,
    Values,
    differences,
    estimate,
    paired_tests,
    values_of,
)
from gamrl_ray.report.table import Table, Value
from gamrl_ray.results.cells import ALGORITHM, Cell
from gamrl_ray.results.layout import Quantity
from gamrl_ray.results.ranking import Ranking


def _by_seed(results: Results, cell: Cell, quantity: Quantity) -> Values:
    """With the variants averaged, since two sweeps may have different ones."""
    values, means = values_of(results.runs[cell], quantity), Values()
    for seed in {seed for seed, _ in values}:
        own = [values.get((seed, variant)) for variant in results.plan.variants]
        if all((seed, variant) in values for variant in results.plan.variants):
            means[seed, ""] = None if None in own else fmean(each or 0.0 for each in own)
    return means


def compare_sweeps(rankings: dict[str, Ranking]) -> Table:
    tasks = {ranking.plan.task for ranking in rankings.values()}
    require(len(tasks) == 1, f"these sweeps are of different tasks: {', '.join(sorted(tasks))}")
    sweeps = {name: Results(ranking) for name, ranking in rankings.items()}
    first_name, first = next(iter(sweeps.items()))
    shared = [
        x for x in first.quantities() if all(x in each.layout.league for each in sweeps.values())
    ]
    compared, starts = shared[: first.layout.compared], dict[tuple[str, Cell], list[Value]]()
    pairs, found, grid = {}, {}, {axis: axis for x in rankings.values() for axis in x.plan.grid}
    for name, results in sweeps.items():
        for cell in results.plan.cells:
            own = {each: _by_seed(results, cell, each) for each in shared}
            seeds = results.plan.eval_seeds
            means = [estimate(y, [""], seeds, bounds_of(x)) for x, y in own.items()]
            rivals = [
                x for x in (cell, cell.at({ALGORITHM: first.layout.baseline})) if x in first.runs
            ]
            against = rivals[0].algorithm if rivals and results is not first else None
            options = [str(cell[axis]) if axis in cell else None for axis in grid]
            starts[name, cell] = [name, cell.size, *options, cell.algorithm, *means, against]
            for each in compared if against else ():
                paired = differences(own[each], _by_seed(first, rivals[0], each))
                pairs[name, cell, each] = paired
                found[name, cell, each] = estimate(paired, [""], seeds, difference_bounds(each))
    tested = paired_tests(pairs, found, [""])
    rows = [
        [*start, *(tested.get((*key, each), Estimate(None)) for each in compared)]
        for key, start in starts.items()
    ]
    columns = {"sweep": "sweep", "size": first.layout.size_label, **grid, "algorithm": "algorithm"}
    columns |= {column_name(each): each.label for each in shared} | {"against": "against"}
    columns |= {f"{column_name(each)}_less_first": f"Δ {each.label}" for each in compared}
    note = (
        "Means over evaluation seeds, with 95% Student-t intervals. Δ is the difference from the "
        f"named algorithm in {first_name}, paired on the seeds that both have, and {DAGGER}"
    )
    terms = [text for each in shared for text in described(each, first.layout)]
    return Table(
        "sweeps", "Comparison of sweeps", columns, rows, [note, *_cautions(rankings)], terms
    )


def _cautions(rankings: dict[str, Ranking]) -> list[str]:
    notes = [
        f"{name} is unfinished{mark}." for name, x in rankings.items() if (mark := partial_mark(x))
    ]
    notes += [
        f"In {name}: {note}" for name, x in rankings.items() for note in Results(x).policy_notes()
    ]
    options = {name: ranking.plan.options for name, ranking in rankings.items()}
    for option in sorted({key for each in options.values() for key in each}):
        values = {name: str(each.get(option, "its default")) for name, each in options.items()}
        if len(set(values.values())) > 1:
            listed = ", ".join(f"{value} in {name}" for name, value in values.items())
            notes.append(f"The task's {option} differs: {listed}.")
    versions = {
        name: sorted({x.results_version for x in each.runs()}) for name, each in rankings.items()
    }
    if len({version for each in versions.values() for version in each}) > 1:
        listed = ", ".join(f"{' and '.join(map(str, x))} in {name}" for name, x in versions.items())
        notes.append(f"The results versions differ: {listed}.")
    return notes
