import gzip

import pytest

from gamrl_ray.errors import UserError
from gamrl_ray.sequences import text
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.splits import split
from gamrl_ray.sequences.vocabulary import Vocabulary

VALUES = ["0010", "nan", "c1ccCl", "zoé"]
TABLE = "id,seq\n1,0010\n2,nan\n3,c1ccCl\n4,zoé\n"
FASTA = ">one\nACGT\nTT\n>two\nGGC\n"
SAVINGS = {
    "clean": lambda x: x,
    "CRLF": lambda x: x.replace("\n", "\r\n"),
    "CR": lambda x: x.replace("\n", "\r"),
    "BOM": lambda x: "\ufeff" + x,
    "blank lines": lambda x: "\n" + x.replace("\n", "\n\n"),
    "stray spaces": lambda x: x.replace("\n", " \n").replace(",", " , "),
    "no last newline": lambda x: x[:-1],
    "decomposed accents": lambda x: x.replace("é", "e\u0301"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return read_sequences(Source(tmp_path / name, **options)).texts

    return read


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, saving, suffix):
    saved = SAVINGS[saving]
    assert read(f"a.txt{suffix}", saved("\n".join(VALUES) + "\n")) == VALUES
    assert read(f"a.csv{suffix}", saved(TABLE), column="seq") == VALUES
    assert read(f"a{suffix}", saved(FASTA)) == ["ACGTTT", "GGC"]


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        "My data, exported\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("seq", "Seq"),
        TABLE.replace("\n", ",,\n") + ",,,\n",
        TABLE.replace("1,0010", '"one, or so","0010"'),
        "seq\n" + "\n".join(VALUES),
    ],
)
def test_tables_in_many_dialects(read, content):
    assert read("a.csv", content, column="seq") == VALUES


def test_fasta_loses_its_mask_and_comments_and_keeps_its_gaps(read):
    assert read("a.pro", "# note\n>x\nac-gT\n;note\nA A\n") == ["AC-GTAA"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", " \n", None, "is empty"),
        ("a.txt", "a\nzoé".encode("latin-1"), None, "line 2: not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), None, "save the file as UTF-8"),
        ("a.csv", TABLE, None, "needs --column; its columns are 'id', 'seq'"),
        ("a.csv", TABLE, "dna", "no column 'dna'"),
        ("a.csv", TABLE + "5\n", "seq", "line 6: 1 field"),
        ("a.csv", TABLE + "5,\n", "seq", "line 6: 'seq' is empty"),
        ("a.csv", TABLE + "5,1.01E+29\n", "seq", "line 6.*spreadsheet"),
        ("a.csv", TABLE.replace("2,", '2,"'), "seq", "line 3: a quotation mark"),
        ("a.csv", "seq,seq\na,b\n", "seq", "two columns"),
        ("a.fa", ">a\n>b\nAC\n", None, "line 1: a header with no sequence"),
        ("a.fa", ">a\nAC1\n", None, "line 2: '1' is no residue"),
    ],
)
def test_a_bad_file_gets_its_cause_and_line(read, name, content, column, message):
    with pytest.raises(UserError, match=message):
        read(name, content, column=column)


def test_the_size_limit_counts_text_and_not_compressed_bytes(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**20)
    with pytest.raises(UserError, match="limit of 1 MiB"):
        read("a.txt.gz", "a\n" * 2**20)


def test_a_folder_keeps_its_own_splits(tmp_path):
    for name, content in {"train": "a\nb", "valid": "c", "test": "d"}.items():
        (tmp_path / f"{name}.txt").write_text(content)
    assert read_sequences(Source(tmp_path)).parts == [["a", "b"], ["c"], ["d"]]


@pytest.mark.parametrize("seed", range(3))
def test_no_duplicate_crosses_a_split(seed):
    items = [str(n % 70) for n in range(200)]
    splits = split(items, str, seed, 100)
    parts = [splits.train, splits.validation, splits.test]
    assert sorted(item for part in parts for item in part) == sorted(items)
    assert sum(len(set(part)) for part in parts) == 70
    assert splits == split(items, str, seed, 100) != split(items, str, seed + 1, 100)
    assert splits.subset(20, seed)[:5] == splits.subset(5, seed)


def test_given_splits_lose_what_a_later_split_holds():
    splits = split(["a", "b", "c"], str, 0, 9, validation=["b", "c"], test=["c"])
    assert vars(splits) == {"train": ["a"], "validation": ["b"], "test": ["c"]}


def test_words_go_to_tokens_and_back():
    words = Vocabulary.covering(["the cat", "a cat"], "words")
    assert words.decode(words.encode(["the  a cat", ""])) == ["the a cat", ""]
