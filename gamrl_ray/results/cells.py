"""A cell: one value for each of a sweep's axes. It gets a search and a winner of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

# Every cell has these two. A task's `size_name` says what its size counts.
SIZE, ALGORITHM = "size", "algorithm"


class Cell(Mapping[str, Any]):
    """An axis that has no effect on the cell's algorithm is left out."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        order = sorted(values, key=lambda axis: (axis != SIZE, axis != ALGORITHM, axis))
        self._values = {axis: values[axis] for axis in order}
        self._hash = hash(tuple(self._values.items()))

    def __getitem__(self, axis: str) -> Any:
        return self._values[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._values == other._values

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """The hash of a text differs from one process to the next."""
        return Cell, (self._values,)

    def __str__(self) -> str:
        """As in 500/dpg_off/policy=copy."""
        return "/".join(str(x) if k in (SIZE, ALGORITHM) else f"{k}={x}" for k, x in self.items())

    __repr__ = __str__

    @property
    def size(self) -> int:
        return int(self[SIZE])

    @property
    def algorithm(self) -> str:
        return str(self[ALGORITHM])

    @property
    def options(self) -> dict[str, Any]:
        """The values of the axes that --grid added."""
        return dict(self.without(SIZE, ALGORITHM))

    def without(self, *axes: str) -> "Cell":
        return Cell({axis: value for axis, value in self.items() if axis not in axes})

    def at(self, values: Mapping[str, Any]) -> "Cell":
        """With these values in place of its own."""
        return Cell({**self, **values})

    def agrees_with(self, values: Mapping[str, Any]) -> bool:
        """On the axes that both have."""
        return all(values.get(axis, own) == own for axis, own in self.items())
