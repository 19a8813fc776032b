"""Labelled texts as people and spreadsheets save them."""

import pytest

from heddle.data import source
from heddle.data.labelled import Example
from heddle.data.messages import BadInputError

EXPECTED = [Example('Café, "noir"', "a"), Example("tea", "1")]


@pytest.fixture
def read(tmp_path):
    def run(content, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = {"path": str(tmp_path / name), "text_column": "text", "label_column": "label", "encoding": encoding}
        return list(source.examples({"data": data}))

    return run


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, ""noir""",a\ntea,1\n',
        '\ufeffText ; Label\r\n"Café, ""noir""";a\r\n;\r\ntea; 1',
        'sep=;\nMy survey\n\nid;label;text;;\n7;a;"Café, ""noir""";;\n8;1;tea;;\n',
        'Reviews, March 2024\ntext,label\n"Café, ""noir""",a\ntea,1\n',
        'Author,Ada\n\ntext,label\n"Café, ""noir""",a\ntea,1\n',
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
        ("text,label\na,x\nb,y\nlabel,text\nx,c\n", ":4: this row is a header with other columns"),
        ("1,a,x,\n2,b,y,ok\n3,c,x,\nid,text,label,note\n4,d,y,\n5,e,x,\n", ":4: this row names the columns"),
        ("a,x\ntext,label\nb,y\nc,x\n", ":2: this row names the columns"),
        ('Survey\n"a, b",x\nc,y\ntext,label\nd,y\ne,x\n', ":4: this row names the columns"),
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
def test_two_spellings_of_a_label_are_refused(read, label):
    with pytest.raises(BadInputError, match=rf":3: the label '{label}' is spelt 'Spam' in .*:2"):
        read(f"text,label\na,Spam\nb,{label}\n")


@pytest.mark.parametrize(
    "content",
    [
        "id,text,label,comment\n1,Fine,pos,\n2,Late, and broken,neg\n3,Bad,neg,sad\n",
        "id;text;label;comment\n1;Fine;pos\n2;Late; and broken;neg\n3;Bad;neg\n",
        "id,label,text,comment\n1,pos,Fine\n2,neg,Late, and broken\n",
        "id,text,label,comment\n1,Fine,pos\n2,Late,and broken,neg\n3,Bad,neg\n4,Good,pos\n5,Poor,neg\n",
        "title,text,label,comment\nA,Fine,pos\nOh, no,Late,neg\nB,Bad,neg\nC,Good,pos\nD,Poor,neg\n",
        "text\tlabel\tcomment\nFine\tpos\nLate\tand broken\tneg\nBad\tneg\nGood\tpos\nPoor\tneg\n",
        'text,label\n"Fine, really",pos\nLate, and broken\nBad,neg\n',
        "id,text,label,comment\n1,Fine,pos,\n2,Late, and broken,neg\n3,Good, and cheap,pos\n",
        "id,text,label,comment\n1,Fine,pos,\n2,Late, and broken,neg\n",
        "id,text,label,comment\n1,Fine,pos,ok\n2,Late,and broken,neg\n3,Bad,neg,sad\n4,Poor,neg,\n",
        "label,text,comment\npos,Fine,\nneg,Late, and broken\n",
        "label,text,comment\npos,Fine,ok\nneg,Late, and broken,\n",
        "label,text,comment\npos,Fine,ok\nneg,Late, and broken\n",
        "id,text,label,comment\n1,Fine,pos,\n2,It cost 1,000 dollars,neg\n3,Bad,neg,\n",
        "id, text, label, comment\n1, Fine, pos, ok\n2, Late, and broken, neg\n3, Bad, neg, sad\n",
        'text,label\n"A ""fine"" one",pos\nLate, broken\nBad,neg\n',
        "text,label,comment\nFine,pos,\nMore neg than, pos,neg\nBad,neg,\n",
        "text,label,comment\nFine,pos,\nNice, too,pos\nBad,neg,\nWarm, too,pos\n",
        'label,text,comment\npos,"Fine, really"\nneg,Late, and broken\n',
        'label,text,comment\npos,A "fine" one,ok\nneg,Said "late", and broken\n',
    ],
)
def test_a_text_that_an_unquoted_delimiter_cuts_is_refused(read, content):
    with pytest.raises(BadInputError, match=r"data\.csv:3: .* seems to have cut a text in two"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        'label,text\nneg,dull\npos,"Great film\nneg,bad film\nneg,it was 12"\n',
        'label,text\nneg,dull\npos,"Great film\n\nneg,bad, bad film\nneg,it was 12"\n',
        'label,text\nneg,dull\npos,"Great film\nneg, bad film\nneg,it was 12"\n',
        'label, text\nneg, dull\npos, "Great film\nneg, it was 12"\n',
        'text;label;note\ndull;pos\n"Great film;pos\nbad film;neg\nit was 12";neg\n',
        'label\ttext\nneg\tdull\npos\t"Great film\nneg\tbad film\nneg\tit was 12"\n',
        'label,text\r\nneg,dull\r\npos,"Great film\r\nneg,it was 12"\r\n',
        'label,text\npos,good\npos,"Great film\nneg,it was 12"\n',
        'id,label,text\n1,a,dull\n2,b,"Great film\n3,c,it was 12"\n',
        'label,text\nneg,"dull, slow"\npos,"Great film\nneg,it was 12"\n',
        'text\tlabel\ndull\tc\n"Great film\ta\nit was 12"\tb\n',
        'label,text\nneg,"a ""dull"" one"\npos,"Great film\nneg,bad film\nneg,it was 12"\n',
        'label,text\nneg,"a ""dull"" one"\npos,"Great film\nneg,it was 12"\npos,a "fine" one\n',
        'label,text,note\nneg,"a ""dull"" one"\npos,"Great film,\nneg,it was 12",ok\n',
    ],
)
def test_stray_quotes_that_pair_up_across_rows_are_refused(read, content):
    with pytest.raises(BadInputError, match=r"data\.csv:3: a quote joins"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Well, hello\nand, again",pos\n"One, two",neg\n',
        'label,text\npos,"Hello\nWell, goodbye"\nneg,"a\n\nb"\n',
        'label,text\r\npos,"Great film\nneg,bad film\nneg,it was 12"\r\nneg,dull\r\n',
        'label,text\npos,"Great film\nneg,it was 12"\nneg,"two\nlines"\n',
        'label,text\npos,"Great film\nneg,it was 12"\nneg,"Hello,\nworld, again"\n',
        'label,text\npos,"I paid\n1,000 dollars"\nneg,dull\n',
        'text,label\n"Dear all,\nthanks,\nBob",pos\ndull,neg\n',
        'label\ttext\npos\t"def f():\n\treturn 1"\nneg\tdull\n',
        "label\ttext\tsource\npos\tfine\t web\nneg\tdull\t\n",
        "text,label\nfine, pos\nbad, neg\ngood, pos\n",
        "label,text\npos, fine\nneg,bad\npos,good\n",
        "text,label,predicted\na,pos,pos\nb,pos,neg\nc,neg,pos\n",
        "text,label,predicted\na,pos,neg\nb,neg,pos\n",
        'label,text,comment\npos,"Fine, really", see above\nneg,dull\n',
        '"label","text"\n"pos","Great film\nneg,it was 12"\n"neg","dull"\n',
        "text,label,id\na, pos,1\nb,pos,2\nc,neg,3\n",
        "text,label,\na,pos,a note\nb,neg,\n",
    ],
)
def test_a_sound_table_gets_no_warning(read, capsys, content):
    assert {example.label for example in read(content)} == {"pos", "neg"}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ('text\tlabel\n"one\ntwo\tthree"\ta\ntea\tb\n', "one\ntwo\tthree"),
        ('label\ttext\na\t"one\ttwo\nthree"\nb\ttea\n', "one\ttwo\nthree"),
        ('text\tlabel\n"Great film\ta\n"No," he said\tb\n', '"Great film'),
        ('text\tlabel\n"Hi," she said\ta\ntea\tb\n', '"Hi," she said'),
    ],
)
def test_tsv_may_be_quoted_or_raw(read, content, first):
    assert read(content)[0] == (first, "a")


def test_one_bad_quote_in_a_quoted_tsv_is_refused(read):
    with pytest.raises(BadInputError, match=r"data\.tsv:3: a quote in this row is not closed"):
        read('text\tlabel\n"fine"\t"a"\n"cut off\tb\n', "data.tsv")


def test_a_comment_that_opens_with_a_space_is_read_as_a_writer_wrote_it(read, capsys):
    assert read('label,text,comment\npos,"Fine, really",ok\nneg,Late, see above\n')[1] == ("Late", "neg")
    assert capsys.readouterr().err == ""


def test_warnings_of_one_kind_are_cut_short(read, capsys):
    read("text,label\n" + "a,x\n" * 100 + "".join(f"a,stray {number}\n" for number in range(20)))
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == 5
    assert warnings[-1].endswith(":106: warning: no other row has the label 'stray 4' (and 15 more of this kind)")
