"""TFBind8: exact KL against seconds and reward evaluations, beside torchgfn's trajectory balance."""

import csv
from pathlib import Path


def write_rewards(scores: Path, out: Path) -> None:
    """Each row scores an 8-mer and its reverse complement."""
    with scores.open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    found = {text: float(row[2]) for row in rows for text in row[:2]}
    least, most = min(found.values()), max(found.values())
    with out.open("w", newline="") as file:
        scaled = ((text, (score - least) / (most - least)) for text, score in sorted(found.items()))
        csv.writer(file).writerows(
            [("sequence", "reward"), *((x, max(10 * y**3, 0.001)) for x, y in scaled)]
        )
