"""A generated English-French corpus: numbers in words to translate, and digits to copy."""

import random

from gamrl_ray.tasks.bleu.corpus import Pair

ENGLISH = str.split(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
ENGLISH_TENS = str.split("twenty thirty forty fifty sixty seventy eighty ninety")
FRENCH = str.split(
    "zéro un deux trois quatre cinq six sept huit neuf dix onze douze treize quatorze quinze seize "
    "dix-sept dix-huit dix-neuf"
)
FRENCH_TENS = str.split("vingt trente quarante cinquante soixante")
THINGS = [("books", "livres"), ("pens", "stylos"), ("hats", "chapeaux"), ("nails", "clous")]
COLOURS = [("red", "rouges"), ("blue", "bleus"), ("green", "verts"), ("black", "noirs")]


def english(n: int) -> str:
    if n < 20:
        return ENGLISH[n]
    if n < 100:
        return ENGLISH_TENS[n // 10 - 2] + (f"-{ENGLISH[n % 10]}" if n % 10 else "")
    unit, name = (100, "hundred") if n < 1000 else (1000, "thousand")
    return f"{english(n // unit)} {name}" + (f" {english(n % unit)}" if n % unit else "")


def french(n: int) -> str:
    """For n below 80,000, past which "vingts" and "cents" lose their s before "mille"."""
    if n < 20:
        return FRENCH[n]
    if n < 80:
        tens = min(n // 10, 6)
        rest = n - 10 * tens
        link = " et " if rest in (1, 11) else "-"
        return FRENCH_TENS[tens - 2] + (link + FRENCH[rest] if rest else "")
    if n < 100:
        return "quatre-vingt" + (f"-{FRENCH[n - 80]}" if n > 80 else "s")
    unit, name = (100, "cent") if n < 1000 else (1000, "mille")
    count, rest = divmod(n, unit)
    head = name if count == 1 else f"{french(count)} {name}"
    return f"{head} {french(rest)}" if rest else head + "s" * (count > 1 and unit == 100)


def generated_pairs(count: int) -> list[Pair]:
    generator, pairs = random.Random(0), []
    for _ in range(count):
        n, box = generator.randrange(2, 20_000), generator.randrange(1, 100)
        (things, choses), (colour, couleur) = generator.choice(THINGS), generator.choice(COLOURS)
        pairs.append(
            (
                f"{english(n)} {colour} {things} in box {box}",
                f"{french(n)} {choses} {couleur} dans la boîte {box}",
            )
        )
    return pairs
