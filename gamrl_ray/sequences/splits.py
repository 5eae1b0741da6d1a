"""Training, validation and test splits that no duplicate crosses."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gamrl_ray.errors import require

Item = TypeVar("Item")
HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Splits(Generic[Item]):
    """The same for all runs, so that one seed's search never sees another seed's test data."""

    train: list[Item]
    validation: list[Item]
    test: list[Item]

    def check_size(self, size: int) -> None:
        require(
            size <= len(self.train),
            f"a size of {size:,} is more than the {len(self.train):,} training records "
            f"({len(self.validation):,} more are for validation, and {len(self.test):,} for test)",
        )

    def subset(self, size: int, seed: int) -> list[Item]:
        """A run's data D. With one seed, a larger D extends a smaller one."""
        self.check_size(size)
        shuffled = list(self.train)
        random.Random(f"subset {seed}").shuffle(shuffled)
        return shuffled[:size]


def split(
    items: list[Item],
    key: Callable[[Item], str],
    seed: int,
    most_held_out: int,
    validation: list[Item] | None = None,
    test: list[Item] | None = None,
) -> Splits[Item]:
    """Cut whichever held-out split is not given from `items`, keeping equal keys together.

    A key in several given splits stays in the test split, or else in the validation split.
    """
    taken = {key(item) for item in [*(validation or []), *(test or [])]}
    free = sorted({key(item) for item in items} - taken)
    random.Random(f"split {seed}").shuffle(free)
    count = min(most_held_out, max(1, round(HELD_OUT_SHARE * len(free))))

    def cut(keys: set[str]) -> list[Item]:
        return [item for item in items if key(item) in keys]

    if test is None:
        test, free = cut(set(free[:count])), free[count:]
    if validation is None:
        validation, free = cut(set(free[:count])), free[count:]
    tested = {key(item) for item in test}
    splits = Splits(cut(set(free)), [x for x in validation if key(x) not in tested], test)
    require(
        splits.train and splits.validation and splits.test,
        f"too few distinct records for three splits: {len(splits.train)} are left for training, "
        f"{len(splits.validation)} for validation and {len(splits.test)} for test",
    )
    return splits
