import csv
import gzip
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foe_service.config.loader import config_of
from foe_service.core.errors import InputError
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.data.tables.conversion import write_table
from tests.support import crowd

EXPERTS = {"a": {}, "a.v2": {}}
CONFIG = config_of({"task": "classify", "labels": ["positive", "NA", "1"], "experts": EXPERTS})
REGRESS = config_of({"task": "regress", "experts": EXPERTS})

TEXT = 'Fine; "very",\nso'
CLEAN = [
    {
        "id": "007",
        "input": TEXT,
        "target": "positive",
        "outputs": {"a": {"label": "NA", "confidence": 0.5}, "a.v2": {"probs": {"1": 0.25}}},
    },
    {"id": "2", "input": "é", "target": "1", "outputs": {"a": {"label": "1"}, "a.v2": None}},
    {"id": "3", "input": "'=x", "target": "NA", "outputs": {"a": {"label": "positive"}}},
]
GRID = [
    ["id", "input", "target", "a.label", "a.confidence", "a.v2.probs.1", "a.v2.failed"],
    ["007", TEXT, "positive", "NA", 0.5, 0.25, None],
    [2, "é", 1, 1.0, None, None, True],
    [3, "'=x", "NA", "Positive ", None, None, False],
]
CSV = """\
id,input,target,a.label,a.confidence,a.v2.probs.1,a.v2.failed
007,"Fine; ""very"",
so",positive,NA,0.5,0.25,
2,é,1,1,,,true
3,'=x,NA,positive,,,
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(rows, config=CONFIG, targets=True, **columns):
    records = read_records(Source.of(rows, columns), config, targets)
    return [record.to_json(Path()) for record in records]


def saved(content, name="t.csv"):
    data = content if isinstance(content, bytes) else content.encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def separated(separator):
    return CSV.replace(",", separator).replace(f'""{separator}', '"",')


def workbook(*grids, edit=lambda book: None):
    book = openpyxl.Workbook()
    for grid in grids:
        sheet = book.create_sheet()
        for row in grid:
            sheet.append(row)
    edit(book)
    book.save("t.xlsx")
    return "t.xlsx"


def parquet(rows):
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), "t.parquet")
    return "t.parquet"


TWINS = {
    "clean": CSV,
    "mark": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "decimal commas": separated(";").replace("0.", "0,").replace(";1;1;", ";1,0;1,0;"),
    "sep line": "sep=;\n" + separated(";"),
    "tabs": separated("\t"),
    "padded": separated(", "),
    "header": CSV.replace("id,input,target,a.label", "ID, Input ,TARGET,A. Label"),
    "bare column": CSV.replace("a.label", "a"),
    "flattened": CSV.replace(",a.", ",outputs.a."),
    "blank rows": "\n" + CSV.replace("\n2,", "\n\n,,,,,,\n \n2,") + ",,\n",
    "title": "Reviews, by input\nid,17\n\n" + CSV,
    "labels": CSV.replace(",1,1,", ",1.0, 1,").replace("positive", "Positive "),
    "last separator": CSV.replace("\n", ",\n").replace(",,\nso", ",\nso"),
}


@pytest.mark.parametrize("form", TWINS)
def test_a_csv_reads_as_its_twin(form):
    assert read(saved(TWINS[form])) == CLEAN


def test_every_format_reads_as_its_twin():
    assert read(saved(separated("\t"), "t.TSV")) == CLEAN
    assert read(saved(CSV, "t.csv.gz")) == CLEAN
    assert read(saved(json.dumps(CLEAN, indent=1), "t.json.gz")) == CLEAN
    assert read(workbook([["Notes"]], [["Reviews"], [], *([None, *r] for r in GRID)])) == CLEAN
    flat = [dict(zip(GRID[0], row, strict=True)) for row in GRID[1:]]
    names = ("id", "target", "a.label")
    assert read(parquet([row | {n: str(row[n]) for n in names} for row in flat])) == CLEAN
    nested = json.loads(json.dumps(CLEAN).replace("null", '{"failed": true}'))
    assert read(parquet(nested)) == CLEAN


def test_long_texts_chats_and_images():
    long, chat = "word, " * 100_000, '"[{""role"": ""user""}]"'
    rows = read(saved(f'input,input:json,input.image\n"{long}",,\n,{chat},\n,,cat.png'))
    assert [row["input"] for row in rows] == [long, [{"role": "user"}], {"image": "cat.png"}]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,input\n1.234,x", [1.234]),
        ("a;input\n1,234;x\n0,5;y", [1.234, 0.5]),
        ("a;input\n1.234;x\n-1.5e1;y", [1.234, -15]),
    ],
)
def test_the_other_numbers_tell_the_decimal_mark(text, values):
    assert [row["outputs"]["a"]["value"] for row in read(saved(text), REGRESS)] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("input,target\nx,1\nwell, yes,1", "3: the header has 2 cells, and this row has 3"),
        ('input,target\n"x\ny",1\nz', "4: the header has 2 cells, and this row has 1"),
        ('input,target\n"open,1\nz,1', "2: a quote that opens a cell"),
        ('input,target\n"open,1\n"z",1', "2: a quote that opens a cell"),
        ("input,note,note\nx,1,2", "1: the column 'note' appears twice"),
        ("input,Input\nx,y", "1: the columns 'input' and 'Input' mean the same"),
        ("input,note\nx,1\ninput,note", "3: this row repeats the header"),
        ("id,input,a\n1,x,2\nTotal,,2", "3: this looks like a row of totals"),
        ('input,target\nx,"1,234"', "2: column 'target': 1,234 could be a fraction or 1234"),
        ("input;target\nx;1.234", "2: column 'target': 1.234 could be a fraction or 1234"),
        ("input,a\nx,NA", "2: column 'a': 'NA' is not a plain number"),
        ("input,a\n#REF!,1", "2: column 'input': #REF! is a spreadsheet's error"),
        ("a,a.failed\n1,true", "2: a has both failed and answered"),
        ("a,a.failed\n1,maybe", "2: column 'a.failed': should be true, false or empty"),
        ("input,input:json\nx,[1]", "2: column 'input:json': another column gives this value"),
        ("text,label\ninput,1", "1: no column holds .* --input-column. There are 'text', 'label'"),
        ('input\tid\n"a\t1\nb\t2\nc 15"\t3', "2: a quote opens here and closes on line 4"),
        ("input,id\nx,1\nAverage,1.5\nSee the notes,", "3: this looks like a row of totals"),
        (b"input\ncaf\xe9", "2: not text in UTF-8"),
        ("input\nx".encode("utf-16"), "1: not text in UTF-8"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, message):
    with pytest.raises(InputError, match=rf"^t\.csv:{message}"):
        read(saved(content), REGRESS)


def test_a_misspelt_output_gets_a_warning(caplog):
    read(saved("input,a.confidnce\nx,1"))
    assert "did you mean 'a.confidence'?" in caplog.text


def test_a_workbook_is_read_as_it_is_shown():
    def edit(book):
        book.worksheets[1]["A2"].number_format = "000"
        book.worksheets[1].merge_cells("C2:C3")
        book.worksheets[2].sheet_state = "hidden"

    rows = read(workbook([["id", "input", "domain"], [7, 42, "x"], [8, "b"]], GRID, edit=edit))
    assert [(r["id"], r["input"], r["domain"]) for r in rows] == [
        ("007", "42", "x"),
        ("8", "b", "x"),
    ]


@pytest.mark.parametrize(
    ("grids", "message"),
    [
        ([GRID, GRID], " the sheets 'Sheet1', 'Sheet2' could each be the table"),
        ([[["input", "a"], [], ["x", "#N/A"]]], "3: column 'a': #N/A is a spreadsheet's error"),
        ([[["input", "a"], ["x", "=A2"]]], "2: column 'a': its formula has no saved result"),
    ],
)
def test_what_is_wrong_with_a_workbook_is_named(grids, message):
    with pytest.raises(InputError, match=rf"^t\.xlsx:{message}"):
        read(workbook(*grids))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_file_that_is_not_what_its_name_says(name):
    with pytest.raises(InputError, match=f"^{name}: not "):
        read(saved(CSV, name))


ROWS = [{"Review Text": "x", "label": "1", "id": "old", "key": "k"}]


@pytest.mark.parametrize(
    "form",
    [
        lambda: ROWS,
        lambda: saved(json.dumps(ROWS[0]), "t.jsonl"),
        lambda: saved("Title\nReview Text,label,id,key\nx,1,old,k"),
        lambda: workbook([list(ROWS[0]), list(ROWS[0].values())]),
        lambda: parquet(ROWS),
    ],
    ids=["objects", "jsonl", "csv", "xlsx", "parquet"],
)
def test_columns_are_named_in_every_form(form):
    assert read(form(), input="review_text", target="label", id="key") == [
        {"id": "k", "input": "x", "target": "1", "outputs": {}, "original_id": "old"}
    ]
    with pytest.raises(InputError, match="no column 'txt' for --input-column; there are 'Review"):
        read(form(), input="txt")


def test_a_named_key_may_be_absent_from_the_first_rows():
    rows = read([{"input": "x"}, {"input": "y", "topic": "t"}], domain="topic")
    assert [row.get("domain") for row in rows] == [None, "t"]


def test_no_target_is_read_for_a_prediction():
    assert read(saved("input,y\nx,#N/A"), targets=False, target="y") == [
        {"input": "x", "outputs": {}}
    ]


AWKWARD = [*"=+-@'\",;\t\r\n\0 .1é\ud83d\ufeff", "#N/A", "sep=", "Total", "-1"]
texts = st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join)
keys = texts | st.sampled_from(["a", "a.label", "A.v2", "x:json", "x.fingerprint", "note"])
numbers = st.floats(-1e15, 1e15) | st.just(1.234)
values = texts | numbers | st.integers() | st.booleans() | st.lists(texts | numbers, max_size=2)
outputs = st.none() | st.fixed_dictionaries(
    {"text": texts},
    optional={
        "label": texts,
        "probs": st.dictionaries(texts, st.floats(0, 1), min_size=1, max_size=2),
        "confidence": numbers,
        "input_tokens": st.integers(0, 10**12),
        "truncated": st.booleans(),
        "embedding": st.lists(numbers, max_size=2),
    },
)
experts = st.sampled_from(["a", "a.v2", "a.label", "gone", "=x", "input"])
records = st.fixed_dictionaries(
    {
        "input": values | st.fixed_dictionaries({"image": texts}) | st.just([{"role": "user"}]),
        "outputs": st.dictionaries(experts, outputs, max_size=2),
    },
    optional={
        "id": texts,
        "target": texts,
        "fingerprints": st.dictionaries(experts | st.just("judge:a"), texts, min_size=1),
    },
)
noted = st.builds(dict.__or__, records, st.dictionaries(keys, values, max_size=2))


@settings(max_examples=40)
@given(st.lists(noted, min_size=1, max_size=3))
def test_any_records_survive_a_round_trip_and_none_is_a_formula(tmp_path_factory, rows):
    for name in ("t.parquet", "t.tsv.gz", "t.csv"):
        source = Source(tmp_path_factory.getbasetemp() / name)
        write_table(source.path, rows, source.layout(CONFIG))
        back = [row for _, row in source.rows(CONFIG, targets=True)]
        assert [{k: v for k, v in row.items() if v is not None} for row in back] == rows
    with source.path.open(encoding="utf-8-sig", newline="") as file:
        for cell in (cell for row in csv.reader(file) for cell in row):
            assert not cell.lstrip().startswith(tuple("=+-@")) or float(cell) <= 0


@pytest.fixture
def examples():
    crowd.write_config(Path())
    rows = [*crowd.examples(40), {"input": "=break dear", "target": "red"}]
    lines = (f"{row['input']};{row['target']};note {i}\n" for i, row in enumerate(rows))
    saved("Text;Label;Note\n" + "".join(lines), "mine.csv")
    return "mine.csv", "--input-column", "text", "--target-column", "label"


def test_collect_writes_each_format_and_loses_nothing(foe, examples):
    assert foe("collect", *examples, "-o", "r.jsonl").status == 0
    twin = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    assert (twin[-1]["outputs"]["dear"], twin[-1]["Note"]) == (None, "note 40")
    experts = dict.fromkeys(crowd.PRICES)
    config = config_of({"task": "classify", "labels": crowd.LABELS, "experts": experts})
    for name in ("r.json", "r.csv", "r.tsv.gz", "r.parquet"):
        assert "Collected 0 answers" in foe("collect", "r.jsonl", "-o", name).stderr
        written = Path(name).read_bytes()
        assert "Collected 0 answers" in foe("collect", *examples, "-o", name).stderr
        assert (read(name, config), Path(name).read_bytes()) == (twin, written)
    assert json.loads(Path("r.json").read_text()) == twin


@pytest.mark.slow
def test_each_format_trains_to_the_same_bundle(foe, examples):
    foe("collect", *examples, "-o", "r.jsonl")
    bundles = []
    for name in ("r.jsonl", "r.csv", "r.parquet"):
        assert foe("collect", "r.jsonl", "-o", name).status == 0
        assert foe("train", name, "-o", "bundle", "--fuser", "vote").status == 0
        bundles.append([path.read_bytes() for path in sorted(Path("bundle").glob("*.npz"))])
    assert bundles[0] == bundles[1] == bundles[2] != []


def test_collect_keeps_what_a_user_adds_to_the_records(foe, examples):
    foe("collect", *examples, "-o", "r.csv")
    header, *lines = Path("r.csv").read_text().splitlines()
    noted = [f"{header},seen", *(f"{line},yes" for line in lines), f"{lines[0]},twice"]
    saved("\n".join(noted), "r.csv")
    assert foe("collect", *examples, "-o", "r.csv").status == 0
    rows = Source(Path("r.csv")).rows(CONFIG, targets=True)
    assert [row["seen"] for _, row in rows] == ["yes"] * 41 + ["twice"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("r.xlsx", "xlsx is read, not written"),
        ("r.feather", "not supported"),
        ("mine.csv", "would rename its columns"),
        ("t.csv", "not as `collect` writes one"),
    ],
)
def test_collect_refuses_before_it_spends_or_overwrites(foe, examples, name, cause):
    saved("input,note\nticket 1,mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    ran = foe("collect", *examples, "-o", name)
    assert (ran.status, cause in ran.stderr) == (2, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("samples", [1, 2, 3])
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_each_sample_has_columns_of_its_own(form, samples, caplog):
    config = config_of({"task": "generate", "experts": {"a.v2": {"samples": samples}}})
    grid = [["input", "a.v2", "A.v2#2.Text", "a.v2#2.output_tokens", "a.v2#3.failed", "b#2"]]
    grid.append(["q", "one", "two", "7", "true", "mine"])
    path = workbook(grid) if form == "xlsx" else saved("\n".join(map(",".join, grid)))
    outputs = {"a.v2": {"text": "one"}, "a.v2#2": {"text": "two", "output_tokens": 7}}
    rows = [{"input": "q", "outputs": outputs | {"a.v2#3": None}, "b#2": "mine"}]
    assert read(path, config) == rows
    assert caplog.text.count(f"is beyond the `samples: {samples}` of a.v2") == 3 - samples
    write_table(Path("out.csv"), rows, Source(Path()).layout(config))
    assert "a.v2#2.text,a.v2#2.output_tokens" in Path("out.csv").read_text()
    assert read("out.csv", config) == rows
