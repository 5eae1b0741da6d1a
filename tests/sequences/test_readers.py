import gzip
import math

import pytest

from gamrl_ray.errors import UserError
from gamrl_ray.sequences import text
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.rewards import read_log_rewards
from gamrl_ray.sequences.splits import split, split_texts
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


READS = "@r1\nACGTAC\n+\nIIIIII\n@r2\nggt\n+r2\n@II\n"
LAB_FILES = {
    "FASTQ": ("reads.fastq", READS, {}, ["ACGTAC", "GGT"]),
    "FASTQ by its content": ("reads", READS, {}, ["ACGTAC", "GGT"]),
    "SMILES": ("a.smi", "smiles name\nCCO mol1\nC#N\tmy mol\nCl\n", {}, ["CCO", "C#N", "Cl"]),
    "a cell like a header": (
        "a.tsv",
        "id\ttext\n1\tsend audio, text, or video\n2\thi\n",
        {"column": "text"},
        ["send audio, text, or video", "hi"],
    ),
    "plain quotes": (
        "a.tsv",
        'id\tx\n1\t"Hi" she said\n2\t"No\n',
        {"column": "x"},
        ['"Hi" she said', '"No'],
    ),
    "quoted quotes": ("a.tsv", 'id\tx\n1\t"""Hi"" she said"\n', {"column": "x"}, ['"Hi" she said']),
    "a value like the header": (
        "a.csv",
        "name\nanna\nName\nbob\n",
        {"column": "name"},
        ["anna", "Name", "bob"],
    ),
    "and the other way": (
        "a.csv",
        "Name\nanna\nname\nbob\n",
        {"column": "name"},
        ["anna", "name", "bob"],
    ),
    "two lines": ("a.csv", 'seq,note\nAC,"one, and\ntwo"\nGT,x\n', {"column": "seq"}, ["AC", "GT"]),
    "two of a name": ("a.txt", "k\tk\tE\nAC\tGT\t0.1\nCC\tGG\t-2\n", {"column": "2"}, ["GT", "GG"]),
    "no header": ("a.csv", "1,AC,0.5\n2,GT,2\n", {"column": "2"}, ["AC", "GT"]),
    "told so": (
        "a.csv",
        "x,anna\ny,roberto\nz,luis\n",
        {"column": "2", "header": "no"},
        ["anna", "roberto", "luis"],
    ),
    "numbers for names": (
        "a.csv",
        "0,1,2\n5,AC,GG\n6,CA,TT\n",
        {"column": "2", "header": "yes"},
        ["GG", "TT"],
    ),
    "a short row": ("a.csv", "seq,note\nAC,x\nGT\nTG,y\n", {"column": "seq"}, ["AC", "GT", "TG"]),
    "a footer": ("a.csv", TABLE + "# made on Monday\n#end\n", {"column": "seq"}, VALUES),
    "a note between rows": (
        "a.csv",
        "seq,n\nAC,1\n# batch 2\nGT,2\n",
        {"column": "seq"},
        ["AC", "GT"],
    ),
    "ids with a #": (
        "a.csv",
        "id,seq,n\n#1,ACGT,1\n#2,GT,\n#3,TT,4\n",
        {"column": "seq"},
        ["ACGT", "GT", "TT"],
    ),
    "a quoted #": (
        "a.csv",
        'x,n\n"# a title",1\nall it,2\n',
        {"column": "x"},
        ["# a title", "all it"],
    ),
    "JSON lines": ("a.jsonl", '{"text": "AC", "n": 1}\n{"text": "GT", "n": 2}\n', {}, ["AC", "GT"]),
    "and their key": ("a.json", '{"seq": "AC", "id": "a"}\n', {"column": "seq"}, ["AC"]),
    "a colour": ("a.csv", "x,n,note\n#ff0000,3,\nred,1,a\n", {"column": "x"}, ["#ff0000", "red"]),
    "a heading": ("a.csv", "x,n\n# Heading one,1\nb,2\n", {"column": "x"}, ["# Heading one", "b"]),
    "a missing value on top": (
        "a.csv",
        "ACGT,NA\nGG,1\nTA,2\n",
        {"column": "1", "header": "no"},
        ["ACGT", "GG", "TA"],
    ),
    "short rows on top": (
        "a.csv",
        "AC\nGT\nAG,1\nCT,2\nTT,3\n",
        {"column": "1", "header": "no"},
        ["AC", "GT", "AG", "CT", "TT"],
    ),
    "decimal commas": ("a.csv", "AC;1,5\nGT;2,5\n", {"column": "1"}, ["AC", "GT"]),
    "A3M": ("a.a3m", ">q\nMKV\n>hit\nMaaK-\n", {}, ["MKV", "MK-"]),
    "quotations": ("a.txt", "> be me\nlol\n", {"format": "lines"}, ["> be me", "lol"]),
    "a later quotation": ("a.txt", "he said\n> be me\nlol\n", {}, ["he said", "> be me", "lol"]),
    "a JSON array": ("a.json", '[\n  "AC",\n  "GT"\n]\n', {}, ["AC", "GT"]),
    "one of objects": ("a.txt", '[{"s": "AC", "n": 1}]\n', {"column": "s"}, ["AC"]),
    "a nested key": ("a.jsonl.gz", '{"p": {"t": "AC"}, "t": "x"}\n', {"column": "p.t"}, ["AC"]),
    "ions": ("a.txt", "[Na+].[Cl-]\nCC\n", {}, ["[Na+].[Cl-]", "CC"]),
    "CXSMILES": ("a.smi", "CC* |$;;R1$| ethyl\nCO\n", {}, ["CC* |$;;R1$|", "CO"]),
    "and in a table": (
        "a.csv",
        "CC* |$;;R1$|,1\nC* |$;R2$|,2\n",
        {"column": "1"},
        ["CC* |$;;R1$|", "C* |$;R2$|"],
    ),
    "prose": ("a.txt", "Well, yes\nNo, thanks\n", {}, ["Well, yes", "No, thanks"]),
}


@pytest.mark.parametrize("saving", ["clean", "CRLF", "BOM", "no last newline"])
@pytest.mark.parametrize("case", LAB_FILES)
def test_a_labs_file_gives_its_sequences(read, case, saving):
    name, content, options, expected = LAB_FILES[case]
    assert read(name, SAVINGS[saving](content), **options) == expected


def test_blocks_of_gzip_are_read_whole(read):
    assert read("a.fa.bgz", gzip.compress(b">a\nAC\n") + gzip.compress(b">b\nG\n")) == ["AC", "G"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("x.txt", "seq,score\nAC,1\nGT,2\n", None, "needs --column; its columns are 'seq'"),
        ("x.txt", "My run\nseq\tscore\nAC\t1\nGT\t2\n", None, "its columns are 'seq', 'score'"),
        ("a.csv", "x,anna\ny,roberto\nz,luis\n", "2", "give --header yes or --header no"),
        ("a.csv", "name\nanna\nname\n", "name", "line 3 repeats the header"),
        ("a.csv", "seq,n\nAC,1\nTotal of one\n", "seq", "line 3: 1 field; if it is a note"),
        ("a.csv", 'id,x\n1,"Hi" she said\n', "x", "line 2: a quotation mark is out of place"),
        ("a.csv", "x,n\n# batch 2, March\nb,2\n", "x", "line 2 starts with # and may be"),
        ("a.csv", "ACGT,NA\nGG,1\nTA,2\n", "1", "line 1 may be a header or data"),
        ("a.csv", "0,1\nGG,1\nTA,2\n", "1", "line 1 may be a header or data"),
        ("a.csv", "smiles\nC[C@H](O)N |&1:1,3|\n", "smiles", "line 2: 2 field"),
        ("a.csv", "Seq\nid;seq\n1;AC\n", "seq", "lines 1 and 2 could each be the header"),
        ("a.txt", "> be me\nlol\n> be you\nno\n", None, "may be FASTA or text"),
        ("a.fa", ">q\nMKV\n>hit\nMaaK-\n", None, "give --format a3m"),
        ("a.zip", b"PK\x03\x04\xff", None, "is a .zip archive: unpack it"),
        ("a.xlsx", b"PK\x03\x04\xff", "x", "export it as CSV"),
        ("a.jsonl", '{"p": {"t": "x"}, "n": 1}\n', "p", "one of its keys, 'p.t', 'n'"),
        ("a.csv", "id,seq\n# 1,AC\n2,CA\n", "seq", "line 2 starts with # and may be"),
        ("a.csv", "x,n\n#tag,\na tag,2\n", "x", "line 2 starts with # and may be"),
        ("a.csv", TABLE, "3", "columns go from 1 to 2"),
        ("a.fq", "@r\nACGT\n+\nII\n", None, "read 1"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n', None, "give --column one of its keys"),
        ("a.jsonl", '{"text": "x"}\n{oops\n', None, "line 2 is not JSON"),
    ],
)
def test_an_ambiguous_file_names_what_settles_it(read, name, content, column, message):
    with pytest.raises(UserError, match=message):
        read(name, content, column=column)


def test_atoms_are_single_tokens():
    atoms = Vocabulary.covering([molecule := "Clc1c[nH]c%12c1Br"], "smiles")
    assert atoms.symbols == ("%12", "1", "Br", "Cl", "[nH]", "c")
    assert atoms.decode(atoms.encode([molecule])) == [molecule]


def test_any_text_survives_being_put_on_one_line():
    awkward = " a\\n\n\r\t\x1b[0m\u2028é\U000e0001 "
    assert text.from_one_line(line := text.one_line(awkward)) == awkward and line.isprintable()


def test_lines_that_are_not_data_are_named(read, capsys):
    content = "My data\nid,seq\n1,AC\n# batch 2\nid,seq\n2,GT\n"
    assert read("a.csv", content, column="seq") == ["AC", "GT"]
    assert "3 line(s) are titles, notes or headers: 1, 4, 5" in capsys.readouterr().err


def test_rewards_that_start_with_a_hash_count(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,y,note\n#ff0000,3,\n# Heading one,13,\nred,3,a\n")
    assert sum(map(math.exp, read_log_rewards(path, "x", "y", False).values())) == pytest.approx(19)


@pytest.mark.parametrize("seed", range(10))
def test_each_split_has_the_frequencies_of_a_file_with_repeats(seed):
    texts = ["3067"] * 3000 + [str(n) for n in range(1000, 9999, 13)]
    parts = vars(split_texts([texts], seed, 2000)).values()
    assert sorted(text for part in parts for text in part) == sorted(texts)
    for part in parts:
        assert part.count("3067") / len(part) == pytest.approx(3001 / len(texts), abs=0.005)


def test_stray_duplicates_stay_together_and_given_splits_keep_their_frequencies():
    texts = [str(n % 190) for n in range(200)]
    assert split_texts([texts], 0, 100) == split(texts, str, 0, 100)
    parts = [["a"] * 8 + ["b"], ["a"], ["a", "c"]]
    assert list(vars(split_texts(parts, 0, 100)).values()) == parts
