"""The same rows give the same data in every format, and a broken file names its fault."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from heddle.data import source
from heddle.data.messages import BadInputError
from heddle.data.readers import text
from heddle.data.rows import Completion

ROWS = [
    {"id": 1, "text": 'Café, "noir"\nand\tmore', "label": "a"},
    {"id": 2, "text": "=1+1 {tea}", "label": "7"},
]
EXAMPLES = [(row["text"], row["label"]) for row in ROWS]
TEXTS = [row["text"] for row in ROWS]


def as_csv(rows, delimiter=","):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return stream.getvalue().encode()


def as_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def workbook_of(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(stream)
    return stream.getvalue()


def as_workbook(rows):
    return workbook_of(Rows=[rows[0], *(row.values() for row in rows)])


def as_zip(name, content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


WRITERS = {
    "rows.csv": as_csv,
    "rows.tsv": lambda rows: as_csv(rows, "\t"),
    "rows.jsonl": as_json_lines,
    "json_lines.txt": as_json_lines,
    "rows.json": lambda rows: json.dumps(rows).encode(),
    "indented.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-16"),
    "array_without_suffix": lambda rows: json.dumps(rows, indent=2).encode(),
    "rows.parquet": as_parquet,
    "rows.xlsx": as_workbook,
    "workbook_without_suffix": as_workbook,
}
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


@pytest.fixture
def save(tmp_path):
    def run(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return run


def config_of(path, **keys):
    return {"data": {"path": str(path), "encoding": "utf-8", "text_column": "text", "label_column": "label"} | keys}


def examples(path, **keys):
    return list(source.examples(config_of(path, **keys)))


def rows_in(path, **keys):
    return list(source.rows(config_of(path, **keys)))


def documents(path, **keys):
    return ["".join(row.chunks) for row in source.rows(config_of(path, **keys))]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_rows(save, capsys, name):
    file = save(name, WRITERS[name](ROWS))
    assert examples(file) == EXAMPLES
    assert documents(file) == TEXTS
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", WRITERS)
def test_the_column_may_have_another_name_and_blank_texts_are_passed_over(save, name):
    rows = [{"Body": "one"}, {"Body": None}, {"Body": " "}, {"Body": "two, three"}]
    assert documents(save(name, WRITERS[name](rows)), text_column="body") == ["one", "two, three"]
    with pytest.raises(BadInputError, match=r"'absent'.*Body.*set data\.text_column"):
        documents(save(name, WRITERS[name](rows)), text_column="absent")


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_prompts_and_completions_with_their_spaces(save, capsys, name):
    rows = [
        {"Prompt": "Warp, or\n", "completion": " weft ", "text": "x"},
        {"Prompt": "1+1", "completion": "2", "text": ""},
    ]
    assert rows_in(save(name, WRITERS[name](rows))) == [Completion("Warp, or\n", " weft "), Completion("1+1", "2")]
    assert capsys.readouterr().err == ""


CHAT = [{"role": "user", "content": 'Why "warp",\nthen?'}, {"role": "assistant", "content": "Café"}]
TOOLS = [{"name": "weave"}]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("others", [{}, {"prompt": "a", "completion": "b", "text": "c", "body": "d"}])
def test_each_format_gives_messages_as_json_and_they_outrank_other_columns(save, name, others):
    file = save(name, WRITERS[name]([others | {"messages": json.dumps(CHAT)}] * 2))
    assert [(row.messages, row.tools, row.context) for row in rows_in(file)] == [(CHAT, None, 0)] * 2
    if others:
        assert documents(file, text_column="body") == ["d", "d"]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_messages_may_be_nested_with_tools_and_parts(save, name):
    parts = [{"type": "text", "text": "Ca"}, {"type": "text", "text": "fé"}]
    messages = [
        {"role": "user", "content": parts[:1], "name": None},
        {"role": "assistant", "content": parts, "name": "A"},
    ]
    first, second = rows_in(
        save(name, WRITERS[name]([{"messages": messages, "tools": tools} for tools in (TOOLS, None)]))
    )
    assert first.messages == [{"role": "user", "content": "Ca"}, {"role": "assistant", "content": "Café", "name": "A"}]
    assert (first.tools, second.tools) == (TOOLS, None)


@pytest.mark.parametrize(("name", "cell"), [("rows.jsonl", list), ("rows.parquet", list), ("rows.csv", json.dumps)])
def test_a_prompt_and_a_completion_may_be_messages(save, name, cell):
    (row,) = rows_in(save(name, WRITERS[name]([{"prompt": cell(CHAT + CHAT[:1]), "completion": cell(CHAT[1:])}])))
    assert (row.messages, row.context) == (CHAT * 2, 3)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_keeps_a_texts_indentation(save, name):
    assert documents(save(name, WRITERS[name]([{"id": "1", "text": "    return x"}]))) == ["    return x"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,first line\nsecond line\n", ":3: this row has no 'text'"),
        ("prompt,completion\na,b\nc\n", ":3: this row has no 'completion'"),
        ("text,note\nwarp,\nLate, and broken\n", ":3: a ',' seems to have cut"),
        ('id,text\n1,"a, b"\n2,"Great film\n3,bad\n4,it was 12"\n', ":3: a quote joins lines"),
        ('prompt,completion\na,"Great\nb,bad\nc,it was 12"\n', ":2: a quote joins lines"),
        ('prompt,completion\na,"Great\nb,it was 12"\n', ":2: a quote joins lines"),
        ('prompt,completion\n"Great,a\nit was 12",b\n', ":2: a quote joins lines"),
        ('prompt,completion\nz,"x, y"\na,"Great\nb,bad, bad\nc,it was 12"\n', ":3: a quote joins lines"),
        ("question,answer\na,b\nc, \n", ":3: this row has no 'answer'"),
        ("review,stars\nfine,3\n", ":1: no header names"),
        ("kind,body\ntext,hello\nimage,cat\n", ":2: this row names the columns, but those above it look like data"),
        ("a,b\nprompt,completion\nr,s\n", ":2: this row names the columns"),
        ("question,answer\na,b\n,c\n", ":3: this row has no 'question'"),
        ("a,b\nc,d\ne,f\nprompt,completion\nr,s\n", ":4: this row names the columns"),
    ],
)
def test_a_table_that_would_lose_text_is_refused(save, content, message):
    with pytest.raises(BadInputError) as error:
        rows_in(save("rows.csv", content))
    assert f"rows.csv{message}" in str(error.value)


def random_text(choose):
    pieces = ["warp", "weft", "Café", "12", " ", " ", ",", ", ", ";", "|", "\t", "\n", "\n\n", '"', "'", "\\", "#"]
    text = "".join(choose.choices(pieces, k=choose.randint(1, 12)))
    return text if text.strip() else "loom"


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_what_a_csv_writer_wrote_is_read_as_written(save, delimiter):
    choose = random.Random(delimiter)
    for _ in range(150):
        wanted = choose.choice([["text"], ["text", "label"], ["prompt", "completion"]])
        names = wanted + choose.sample(["id", "note", "a,\nb", ""], choose.randint(0, 3))
        choose.shuffle(names)
        rows = [
            {name: random_text(choose) for name in names} | {"id": str(n), "label": choose.choice(["no", "yes"])}
            for n in range(choose.randint(8, 16))
        ]
        rows[0]["label"], rows[-1]["label"] = "rare", "no"
        stream, quoting = io.StringIO(), choose.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=choose.choice(["\n", "\r\n"]))
        writer.writerows([names, *([row[name] for name in names] for row in rows)])
        file = save("rows.tsv" if delimiter == "\t" else "rows.csv", stream.getvalue())
        if "label" in wanted:
            assert examples(file) == [(row["text"].strip(), row["label"]) for row in rows]
        else:
            records = source.language_items(config_of(file))
            assert [record.cells for record in records] == [{name: row[name] for name in wanted} for row in rows]


def test_an_unclosed_quote_stops_a_quoted_csv_of_one_column(save):
    with pytest.raises(BadInputError, match=r"rows\.csv:4: a quote in this row is not closed"):
        documents(save("rows.csv", 'text\n"one, two"\n"say ""hi"""\n"cut off\n'))


def test_json_rows_may_differ_in_kind(save):
    rows = [{"messages": None, "text": "a"}, {"prompt": "b", "completion": "c"}, {"messages": CHAT, "text": None}]
    first, second, third = rows_in(save("rows.jsonl", as_json_lines(rows)))
    assert (first.chunks, second, third.messages) == (["a"], ("b", "c"), CHAT)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "this row needs 'messages', or 'prompt' and 'completion', or 'text'; its keys are ['quest"),
        ({"prompt": "a", "completion": None}, "this row has no 'completion'"),
        ({"prompt": None, "completion": "a"}, "this row has no 'prompt'"),
        ({"prompt": float("nan"), "completion": CHAT[1:]}, "this row has no 'prompt'"),
        ({"instruction": "", "input": None, "output": "a"}, "this row has no 'instruction'"),
        ({"prompt": "a", "completion": CHAT}, "'completion' must be one value"),
        ({"prompt": CHAT, "completion": CHAT[:1]}, "'completion' has no turn with the role 'assistant'"),
        ({"messages": CHAT[:1]}, "'messages' has no turn with the role 'assistant'"),
        ({"messages": "Hello"}, "'messages' must be a JSON list of objects, but is \"Hello\""),
        ({"messages": [{"speaker": "gpt", "value": "a"}]}, "a message needs a 'role' and a 'content' of text"),
        ({"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}, "a message needs a 'role' and"),
    ],
)
def test_a_row_of_an_unknown_shape_names_its_line(save, row, message):
    with pytest.raises(BadInputError) as error:
        rows_in(save("rows.jsonl", as_json_lines([{"messages": CHAT}, row])))
    assert f"rows.jsonl:2: {message}" in str(error.value)


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_file_is_read_and_one_cut_short_is_named(save, codec):
    for name in ("rows.csv", "rows.jsonl"):
        assert documents(save(f"{name}.{codec}", CODECS[codec](WRITERS[name](ROWS)))) == TEXTS
    story = "".join(f"Thread {number}.\n" for number in range(999))
    content = CODECS[codec](story.encode())
    assert documents(save("story", content)) == [story]
    with pytest.raises(BadInputError, match="story is damaged or cut short"):
        documents(save("story", content[:-20]))


@pytest.mark.parametrize("name", WRITERS)
def test_a_pipe_is_read_and_known_by_its_contents(name):
    reading, writing = os.pipe()
    os.write(writing, WRITERS[name](ROWS))
    os.close(writing)
    # Each pipe gets a name of its own, by staying open.
    config = config_of(f"/dev/fd/{reading}") | {"task": "classification"}
    assert source.fingerprint(config) == source.fingerprint(config)
    assert list(source.examples(config)) == EXAMPLES


@pytest.mark.parametrize(
    "story", ["PAR1 is a receptor.", "BZh, he said.", "{braces} open it", '{"key": 1} opens it', "[1] A", "a\ntext\nb"]
)
def test_a_text_that_resembles_another_format_stays_text(save, story):
    assert documents(save("story.txt", story)) == [story]


@pytest.mark.parametrize("name", ["pipe", "rows.txt"])
def test_a_table_without_its_suffix_is_known_by_its_header(save, name):
    assert rows_in(save(name, "prompt,completion\na,b\n"))[0][-2:] == ("a", "b")
    assert documents(save(name, "text, images and more\n")) == ["text, images and more\n"]


def test_a_key_that_a_row_has_twice_is_refused(save):
    for row, message in [('{"text": "a", "text": "b"}', "occurs twice"), ('{"text": "a", "Text": "b"}', "same column")]:
        with pytest.raises(BadInputError, match=rf"rows\.jsonl:1: .*{message}"):
            documents(save("rows.jsonl", row))


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_rows_and_line_ends_may_span_chunks(save, monkeypatch, chunk):
    monkeypatch.setattr(text, "CHUNK", chunk)
    rows = [row | {"more": [-float("inf"), 1.5e-7, None, "😀"]} for row in ROWS]
    assert examples(save("rows.json", json.dumps(rows, indent=1))) == EXAMPLES
    assert documents(save("story.txt", "\r\né\r\n\r😀")) == ["\né\n\n😀"]
    with pytest.raises(BadInputError, match=r"story\.txt:3: not valid utf-8"):
        documents(save("story.txt", b"a\r\nb\r\nc\xe9"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_names_the_encoding(save, encoding):
    assert documents(save("story.txt", "Café\n".encode(encoding)), encoding="cp1252") == ["Café\n"]


def test_utf_16_without_a_mark_must_be_named(save):
    file = save("story.txt", "Tea\n".encode("utf-16-le"))
    with pytest.raises(BadInputError, match=r"data\.encoding=utf-16"):
        documents(file)
    assert documents(file, encoding="utf-16") == ["Tea\n"]


def test_a_workbook_is_read_from_its_one_visible_sheet_that_has_the_columns(save):
    table = [["Survey"], [], [None, "Label ", "TEXT"], [None, 1.0, "a_x000D_\nb", "note"], [], [None, "x", 12]]
    file = save("book.xlsx", workbook_of(Notes=[["read me"]], Old=table[:4], Rows=table))
    with pytest.raises(BadInputError, match="the sheets 'Old' and 'Rows' all have the columns"):
        examples(file)
    book = openpyxl.load_workbook(file)
    book["Old"].sheet_state = "hidden"
    book.save(file)
    assert examples(file) == [("a\nb", "1"), ("12", "x")]


def workbook_with(cell):
    """A workbook whose cell A3 is spelt so. The cells beside it are a formula without a value, and an error."""
    book, plain, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["text", "note", "more"], ["warp", "=A1", "#N/A"], [777]):
        book.active.append(row)
    book.save(plain)
    with zipfile.ZipFile(plain) as before, zipfile.ZipFile(edited, "w") as after:
        for name in before.namelist():
            after.writestr(name, before.read(name).replace(b'<c r="A3" t="n"><v>777</v></c>', cell.encode()))
    return edited.getvalue()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('<c r="A3"><f>A2</f><v/></c>', "a formula with no saved value"),
        ('<c r="A3"><f>A2</f><v>0</v></c>', "a formula with no saved value"),
        ('<c r="A3" t="e"><v>#N/A</v></c>', "the error #N/A"),
        ('<c r="A3" t="e"><f>1/0</f><v>#DIV/0!</v></c>', "the error #DIV/0!"),
    ],
)
def test_a_cell_without_a_value_is_refused(save, cell, message):
    with pytest.raises(BadInputError, match=f"sheet 'Sheet', row 3: 'text' is {message}"):
        documents(save("book.xlsx", workbook_with(cell)))


@pytest.mark.parametrize(("value", "texts"), [("weft", ["warp", "weft"]), ("", ["warp"])])
def test_a_formula_gives_its_saved_value(save, value, texts):
    assert documents(save("book.xlsx", workbook_with(f'<c r="A3" t="str"><f>B9</f><v>{value}</v></c>'))) == texts


GAP = [*ROWS, {"id": 3, "text": "b", "label": None}]
BROKEN = [
    ("gap.parquet", as_parquet(GAP), "gap.parquet: row 3: this row has no 'label'"),
    ("gap.xlsx", as_workbook(GAP), "gap.xlsx: sheet 'Rows', row 4: this row has no 'label'"),
    ("gap.json", json.dumps(GAP), "gap.json:1: row 3: this row has no 'label'"),
    ("lists.parquet", as_parquet([{"text": "a", "label": [1]}]), "row 1: 'label' must be one value"),
    ("cut.parquet", as_parquet(ROWS)[:-9], "cut.parquet is damaged or cut short"),
    ("cut.xlsx", as_workbook(ROWS)[:-99], "cut.xlsx is damaged or cut short"),
    ("cut.json", json.dumps(ROWS)[:-1], "the array is not closed"),
    ("quotes.json", '[\n{"text": "a",\n\'label\': 1}]', "double quotes on line 3"),
    ("strings.json", '["a", "b"]', "each row must be a JSON object"),
    ("wrapped.json", json.dumps({"data": ROWS}), "needs 'text' and 'label'; its keys are ['data']"),
    ("deep.json", '{"text": ' + "[" * 100_000, "not valid JSON"),
    ("rows.zip", as_zip("rows.csv", as_csv(ROWS)), "unpack it"),
    ("old.xls", b"\xd0\xcf\x11\xe0", "old or locked workbook"),
    ("rows.arrow", b"ARROW1\0\0", "not text in utf-8, nor is it Parquet or .xlsx"),
    ("padded.csv", "text,label\na\0,b\n", "padded.csv:2: a NUL byte"),
    ("empty.gz", gzip.compress(b""), "is empty"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[name for name, _, _ in BROKEN])
def test_a_broken_file_names_its_fault(save, name, content, message):
    with pytest.raises(BadInputError) as error:
        examples(save(name, content))
    assert message in str(error.value)


def test_a_folder_is_read_in_order_and_other_files_are_named_and_skipped(save, tmp_path, capsys):
    save("data/b/story.txt.gz", gzip.compress(b"second"))
    save("data/a.md", "first")
    save("data/c.jsonl", as_json_lines(ROWS))
    save("data/picture.png", b"\x89PNG\r\n\x1a\n\0\0")
    save("data/info.json", '{"rows": 2}')
    for litter in (".git/config", ".DS_Store", "Thumbs.db", "~$book.xlsx"):
        save(f"data/{litter}", "litter")
    save("data/_SUCCESS", "")
    os.mkfifo(tmp_path / "data/pipe")
    assert documents(tmp_path / "data") == ["first", "second", *TEXTS]
    skipped = capsys.readouterr().err.splitlines()
    assert len(skipped) == 3
    assert all(name in line for name, line in zip(("info.json", "picture.png", "pipe"), skipped, strict=True))


UNREADABLE = {
    "first.jsonl": '{"text": "a\n{"text": "b"}\n',
    "first.json": '{"text": "a\n{"text": "b"}\n',
    "first.txt": '{"text": "a\n{"text": "b"}\n',
    "number.json": '1 {"text": "a"}\n{"text": "b"}\n',
    "wide.json": as_json_lines(ROWS).decode().encode("utf-16-le"),
    "more.7z": b"7z\xbc\xaf\x27\x1c\0\4",
    "keys.jsonl": '{"body": "a"}\n',
    "keys.json": '[{"body": "a"}, {"body": "b"}]',
    "wrapped.json": json.dumps({"data": ROWS}),
    "texts.json": '["a", "b"]',
    "named.json": '{"texts": ["a", "b"]}',
    "columns.csv": "body,kind\na,b\n",
    "columns.parquet": as_parquet([{"body": "a"}]),
    "pointer.parquet": "version https://git-lfs.github.com/spec/v1\n",
    "wide.txt": "Tea\n".encode("utf-16-le"),
    "paper.pdf": "%PDF-1.4",
    "more.zip": as_zip("rows.csv", as_csv(ROWS)),
}


@pytest.mark.parametrize("read", [documents, examples])
@pytest.mark.parametrize("name", UNREADABLE)
def test_a_folder_is_not_read_without_a_file_of_its_data(save, tmp_path, name, read):
    save("data/good.jsonl", as_json_lines(ROWS))
    save(f"data/{name}", UNREADABLE[name])
    with pytest.raises(BadInputError, match=f"data/{name}"):
        read(tmp_path / "data")


@pytest.mark.parametrize(
    ("path", "eval_path", "trained", "scored"),
    [
        ("set", "set/test/b.txt", "ac", "b"),
        ("set", "set/../set/test", "a", "bc"),
        ("set", "link.txt", "ac", "b"),
        ("set/a.txt", "set", "a", "bc"),
        ("set/test", "set", "bc", "a"),
    ],
)
def test_no_file_is_both_trained_and_scored_on(save, tmp_path, path, eval_path, trained, scored):
    for name in ("a", "test/b", "test/c"):
        save(f"set/{name}.txt", name[-1])
    (tmp_path / "link.txt").symlink_to("set/test/b.txt")
    config = config_of(tmp_path / path, eval_path=str(tmp_path / eval_path))
    for part, texts in ((config, trained), (source.for_eval(config), scored)):
        assert "".join(chunk for row in source.rows(part) for chunk in row.chunks) == texts


def test_a_folder_of_shards_is_one_table(save, tmp_path, capsys):
    save("data/0.parquet", as_parquet(ROWS[:1]))
    save("data/1.csv", as_csv(ROWS[1:]))
    save("data/README.md", "About these rows")
    assert examples(tmp_path / "data") == EXAMPLES
    assert "README.md:1: no header" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["", ".txt"])
def test_a_part_of_a_table_is_not_skipped_for_lack_of_a_header(save, tmp_path, suffix):
    save(f"data/part1{suffix}", as_csv(ROWS))
    save(f"data/README{suffix}", "About these rows")
    assert examples(tmp_path / "data") == EXAMPLES
    save(f"data/part2{suffix}", "3,more,a\n")
    with pytest.raises(BadInputError, match=rf"part2{suffix}:1: no header.*move it out"):
        examples(tmp_path / "data")


def test_a_source_without_text_is_an_error(save, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", save("none.json", "[]"), save("none.csv", "text\n")):
        with pytest.raises(BadInputError, match="holds no text"):
            documents(path)


def test_links_to_folders_are_followed_and_each_folder_is_read_once(save, tmp_path, capsys):
    own, linked = save("photos/own/a.png", "a"), save("elsewhere/b.png", "b")
    for link, target in {"alias": own.parent, "more": linked.parent, "own/loop": "..", "up": tmp_path}.items():
        (tmp_path / "photos" / link).symlink_to(target)
    assert source.image_files(config_of(tmp_path / "photos")) == [tmp_path / "photos/more/b.png", own]
    assert f"photos/up: it is a link to a folder that holds {tmp_path}/photos" in capsys.readouterr().err
    assert documents(tmp_path / "photos") == ["b", "a"]
