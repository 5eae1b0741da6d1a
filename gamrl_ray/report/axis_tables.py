"""Results along the axes of a grid: paired differences, and pivots."""

from gamrl_ray.errors import require
from gamrl_ray.report.glossary import bounds_of, described, difference_bounds
from gamrl_ray.report.result_tables import Results, column_name
from gamrl_ray.report.statistics import DAGGER, differences, paired_tests, values_of
from gamrl_ray.report.table import Table, Value, axis_columns, axis_values
from gamrl_ray.results.cells import ALGORITHM, SIZE


def along(results: Results, axis: str) -> Table:
    """Each cell against the one that has the axis's first value and is otherwise the same."""
    plan, first = results.plan, results.plan.axes[axis][0]
    compared, rivals = results.quantities()[: results.layout.compared], {}
    for cell in plan.cells:
        found = plan.cells_at(cell.at({axis: first}))
        if cell.get(axis, first) != first and len(found) == 1:
            rivals[cell] = found[0]
    pairs = {
        (cell, each): differences(*(values_of(results.runs[x], each) for x in (cell, rival)))
        for cell, rival in rivals.items()
        for each in compared
    }
    means = {key: results.estimate(x, difference_bounds(key[1])) for key, x in pairs.items()}
    tested = paired_tests(pairs, means, plan.variants)
    rows: list[list[Value]] = [
        [*axis_values(plan, cell), *(tested[cell, each] for each in compared)] for cell in rivals
    ]
    columns = axis_columns(plan) | {
        f"{column_name(x)}_less_first": f"Δ {x.label}" for x in compared
    }
    note = f"{results.method} Δ is the difference from {axis} = {first}, seed by seed, and {DAGGER}"
    terms = [text for each in compared for text in described(each, results.layout)]
    title = f"Comparison along {axis}"
    return Table(f"along_{axis}", title, columns, rows if compared else [], [note], terms)


def pivots(results: Results, rows: str | None, columns: str | None) -> list[Table]:
    """A table for each of the main figures. Any other axis gets rows too, and is never averaged."""
    plan = results.plan
    for axis in filter(None, (rows, columns)):
        require(axis in plan.axes, f"the sweep has no axis {axis!r}, but {', '.join(plan.axes)}")
    columns = columns or (SIZE if rows == ALGORITHM else ALGORITHM)
    require(rows != columns, "--rows and --columns need different axes")
    keys = axis_columns(plan, columns)
    keys = dict(sorted(keys.items(), key=lambda key: key[0] != rows))
    places = plan.combinations(columns)
    places.sort(key=lambda place: plan.axes[rows].index(place[rows]) if rows else 0)
    headings = {f"{columns}={value}": f"{columns} = {value}" for value in plan.axes[columns]}
    tables: list[Table] = []
    for quantity in results.quantities()[: results.layout.compared]:
        body: list[list[Value]] = []
        for place in places:
            shown = dict(zip(plan.axes, axis_values(plan, place), strict=True))
            cells = (place.at({columns: value}) for value in plan.axes[columns])
            values = (results.values(cell, cell.algorithm, quantity) for cell in cells)
            body.append(
                [*map(shown.get, keys), *(results.estimate(x, bounds_of(quantity)) for x in values)]
            )
        name, terms = f"pivot_{len(tables) + 1}", described(quantity, results.layout)
        tables.append(Table(name, quantity.label, keys | headings, body, [results.method], terms))
    return tables
