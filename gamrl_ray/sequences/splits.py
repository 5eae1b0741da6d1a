"""Training, validation and test splits."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gamrl_ray.errors import require

Item = TypeVar("Item")
HELD_OUT_SHARE = 0.1
# Past either share of a file, for all repeats or for one sequence's, repeats are frequencies.
REPEATS_SHARE, ONE_SEQUENCE_SHARE = 0.1, 0.002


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


def split_texts(parts: list[list[str]], seed: int, most_held_out: int) -> Splits[str]:
    """`parts` is one file's texts, or given training, validation and test splits.

    A few stray duplicates stay together, so that test CE is of unseen sequences. Where repeats
    are common, contents out all copies of a sequence would change the frequencies. Rows are then
    dealt out evenly, and each split has the file's frequencies.
    """
    texts = [text for part in parts for text in part]
    counts = Counter(texts)
    repeats, most = len(texts) - len(counts), max(counts.values())
    if repeats <= REPEATS_SHARE * len(texts) and most <= max(2, ONE_SEQUENCE_SHARE * len(texts)):
        return split(parts[0], str, seed, most_held_out, *parts[1:])
    if len(parts) > 1:
        return Splits(*parts)
    require(len(texts) >= 3, f"too few records for three splits: there are {len(texts)}")
    generator, distinct = random.Random(f"split {seed}"), sorted(counts)
    generator.shuffle(distinct)
    rows = [text for text in distinct for _ in range(counts[text])]
    count, held_out = min(most_held_out, max(1, round(HELD_OUT_SHARE * len(rows)))), []
    for _ in ("validation", "test"):
        offset = generator.random()
        places = {int((n + offset) * len(rows) / count) for n in range(count)}
        held_out.append([text for n, text in enumerate(rows) if n in places])
        rows = [text for n, text in enumerate(rows) if n not in places]
    return Splits(rows, *held_out)
