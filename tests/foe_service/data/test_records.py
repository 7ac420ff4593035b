import gzip

import pytest

from experts.core.types import Output
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.core.files import read_json_lines, write_json_lines
from foe_service.data.records import read_records
from foe_service.data.sources import Source

GOOD = b'{"id": "1", "input": "text", "target": "yes", "outputs": {"a": {"label": "no"}}}\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "foe.yaml").write_text(
        "task: classify\nlabels: [yes, no, 3]\nexperts:\n  a: {label_map: {Y: yes}}\n  b:\n"
    )

    def read(content, name="records.jsonl"):
        (tmp_path / name).write_bytes(content)
        return list(read_records(Source(tmp_path / name), load_config(tmp_path / "foe.yaml")))

    return read


def test_names_may_be_numbers_and_other_keys_are_kept(read):
    (record,) = read(b'{"id": 7, "target": 3.0, "input": [1, 2.5], "source": "web"}')
    assert (record.id, record.target, record.input) == ("7", "3", [1, 2.5])
    assert (record.outputs, record.extra) == (None, {"source": "web"})


def test_a_key_that_only_resembles_id_is_the_users_own(read):
    assert read(b'{"idx": 7, "input": "text"}')[0].extra == {"idx": 7}


def test_null_is_not_absent_and_labels_are_mapped(read):
    first, second = read(b'{"outputs": {"a": {"label": "Y"}}}\n{"outputs": {"b": null}}')
    assert (first.outputs, second.outputs) == ({"a": Output(label="yes")}, {"b": None})


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\xef\xbb\xbf" + GOOD, "bom.jsonl"),
        (b"\r\n" + GOOD.replace(b"\n", b"\r\n \r\n"), "windows.jsonl"),
        (gzip.compress(GOOD), "PACKED.JSONL.GZ"),
        (b"\xef\xbb\xbf\n [\r\n" + GOOD + b"]", "array.json"),
        (GOOD, "lines.json"),
    ],
    ids=["bom", "windows", "gzip", "array", "lines"],
)
def test_as_other_programs_save_it(read, content, name):
    (record,) = read(content, name)
    assert (record.id, record.outputs) == ("1", {"a": Output(label="no")})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1}', "the id '1' is also on line 1"),
        (b'{"id": [2]}', "`id` should be text"),
        (b'{"traget": "yes"}', "did you mean 'target'?"),
        (b'{"ID": 2}', "did you mean 'id'?"),
        (b'{"target": "maybe"}', "the label 'maybe'"),
        (b'{"target": NaN}', "not nan"),
        (b'{"target": "yes", "target": "no"}', "'target' appears twice"),
        (b'{"input": [1, NaN]}', "nan where a finite number belongs"),
        (b'{"input": {"text": "hello"}}', "`input` should be text"),
        (b'{"input": [{"content": "hello"}]}', "needs a `role`"),
        (b'{"input": {"image": "data:image/png;base64,?"}}', "base64"),
        (b'{"outputs": []}', "keyed by expert"),
        (b'{"outputs": {"a": "yes"}}', "outputs.a: should be an object, not 'yes'"),
        (b'{"outputs": {"a": {"lable": "yes"}}}', "did you mean 'label'?"),
        (b'{"outputs": {"b": {"label": "Y"}}}', "outputs.b: the label 'Y'"),
        (b'{"outputs": {"a": {"probs": {"yes": NaN}}}}', "outputs.a.probs.yes: should be a finite"),
        (b'{"outputs": {"a": {"probs": {"yes": 93}}}}', "outputs.a.probs.yes: should be less"),
        (b'{"outputs": {"a": {"probs": [0.1, 0.9]}}}', "outputs.a.probs: should be an object"),
        (b'{"input": "cut o', "not one JSON object a line"),
        (b"[1, 2]", "expected an object"),
        (b'{"input": "caf\xe9"}', "UTF-8"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, line, cause):
    with pytest.raises(InputError, match=r"records\.jsonl:3: ") as caught:
        read(GOOD + b"\n" + line)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b'{"id": 1}]', "the id '1' is also on line 2"),
        (b'{"id": 2, "id": 3}]', "the key 'id' appears twice"),
        (b'{"id": 2},]', "not one JSON array"),
        (b"{}] []", "not one JSON array: Extra data"),
    ],
)
def test_a_mistake_in_an_array_is_named_with_its_line(read, rest, cause):
    with pytest.raises(InputError, match=rf"records\.json:4: {cause}"):
        read(b"[\n" + GOOD.strip() + b",\n\n" + rest, "records.json")


def test_cut_off_gzip(read):
    with pytest.raises(InputError, match=r"records\.jsonl\.gz:\d: the gzip data is cut off"):
        read(gzip.compress(GOOD)[:-9], "records.jsonl.gz")


@pytest.mark.parametrize("name", ["records.xls", "records.ODS", "records.parquet.gz"])
def test_other_formats_are_refused(read, name):
    with pytest.raises(InputError, match="not supported; use JSON Lines"):
        read(b"id,input\n", name)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_any_text_survives_a_round_trip(tmp_path, name):
    values = [{"input": "é\u2028\r\n\x85 half an emoji \ud83d"}]
    write_json_lines(tmp_path / name, values)
    assert list(read_json_lines(tmp_path / name)) == [(1, *values)]


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "out.jsonl").write_bytes(GOOD)
    with pytest.raises(TypeError):
        write_json_lines(path, [{}, object()])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: GOOD}


def test_a_write_keeps_links_and_permissions(tmp_path):
    (real := tmp_path / "real.jsonl").touch(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(real)
    write_json_lines(link, [{}])
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("{}\n", 0o600)
