"""Labelled texts as people and spreadsheets save them."""

import pytest

from heddle.data.messages import BadInputError
from heddle.data.tables import Example, read_examples

EXPECTED = [Example('Café, "noir"', "a"), Example("tea", "1")]


@pytest.fixture
def read(tmp_path):
    def run(content, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, "text", "label", encoding)

    return run


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, ""noir""",a\ntea,1\n',
        '\ufeffText ; Label\r\n"Café, ""noir""";a\r\n;\r\ntea; 1',
        'sep=;\nMy survey\n\nid;label;text;;\n7;a;"Café, ""noir""";;\n8;1;tea;;\n',
        'text\tlabel\nCafé, "noir"\ta\ntext\tlabel\ntea\t1\n',
        'text\tlabel\r\n"Café, ""noir"""\ta\r\ntea\t1\r\n'.encode("utf-16"),
        '{"text": "Cafe\\u0301, \\"noir\\"", "label": "a"}\n\n{"label": 1.0, "text": "tea", "id": 3}\n',
    ],
)
def test_each_form_gives_the_same_examples(read, content):
    assert read(content) == EXPECTED


def test_a_legacy_encoding_must_be_named(read):
    content = 'text,label\n"Café, ""noir""",a\ntea,1\n'.encode("cp1252")
    with pytest.raises(BadInputError, match=r"data\.csv:2: not valid utf-8.*data\.encoding=cp1252"):
        read(content)
    assert read(content, encoding="cp1252") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"two\nlines",a\nno label\n', ":4: this row has no 'label'"),
        ("text,label\none, two,a\n", ":2: 3 cells under 2 columns"),
        ('text,label\nok,a\n"open,b\nnext,c\n', ":3: a quote in this row is not closed"),
        ("review,stars\nfine,3\n", "set data.text_column and data.label_column"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": [1]}\n', ":2: 'label' must be one value"),
        ('{"text": "a", "label": 1}\n{"text": \n', ":2: not valid JSON"),
        ("text,label\na,x\nb,x\n", "at least two labels"),
        (b"PK\x03\x04", "save it as plain text or CSV"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_file_names_its_fault(read, content, message):
    with pytest.raises(BadInputError) as error:
        read(content)
    assert message in str(error.value)


@pytest.mark.parametrize("label", ["spam", "Spam.", "\uff33pam"])
def test_labels_that_look_alike_are_pointed_out(read, capsys, label):
    assert len(read(f"text,label\na,Spam\nb,{label}\n")) == 2
    assert f":3: warning: '{label}' and 'Spam' count as two labels" in capsys.readouterr().err
