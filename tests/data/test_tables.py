import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wellcar.base.errors import UserError
from wellcar.data.tables import delimited
from wellcar.data.tables.cells import as_text
from wellcar.data.tables.names import find_column, find_target
from wellcar.data.tables.origin import origin, place, slice_rows
from wellcar.data.tables.reader import read_body, read_table
from wellcar.data.tables.settings import TableSettings
from wellcar.job.channel import Channel

CLEAN = 'name,code,price,label\nZoë,007,1.5,yes\n"Smith, Jo",010,2,no\nBob,007,,yes\nAnn,123,4.25,no\n'
EXPECTED = {
    "name": ["Zoë", "Smith, Jo", "Bob", "Ann"],
    "code": ["007", "010", "007", "123"],
    "price": ["1.5", "2", None, "4.25"],
    "label": ["yes", "no", "yes", "no"],
}
HEADER, BODY = CLEAN.split("\n", 1)
KNOWN = {"columns": list(EXPECTED), "target": "label"}


def joined(batches):
    batches = list(batches)
    return {
        name: [v for batch in batches for v in as_text(batch[name]).to_pylist()] for name in batches[0].column_names
    }


def rewritten(**options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", columns=None, target=None, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return joined(read_table(tmp_path / name, columns=columns, target=target, settings=TableSettings(**settings)))

    return read


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 40)


FORMS = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("Bob", "\n   \nBob") + "\n\n",
    "rows of separators": CLEAN.replace("Bob", ",,,\nBob") + ",,,\n,,\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separator on rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator on the header only": HEADER + ",\n" + BODY,
    "semicolons": rewritten(delimiter=";"),
    "tabs": rewritten(delimiter="\t"),
    "pipes": rewritten(delimiter="|"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "padded": rewritten(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "sep line": "sep=;\n" + rewritten(delimiter=";"),
    "title": "Sales report\n\n" + CLEAN,
    "title padded by a spreadsheet": "Sales report,,,\nExported,2024-01-31,,\n,,,\n" + CLEAN,
    "group names above the header": "who,,what,\n" + CLEAN,
    "units below the header": f"{HEADER}\n,-,$,\n{BODY}",
    "units of every column": f"{HEADER}\ntext,-,[EUR],class\n{BODY}",
    "totals": CLEAN + "Total,,7.75,\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2 at level 6": bz2.compress(CLEAN.encode(), 6),
    "xz": lzma.compress(CLEAN.encode()),
    "utf-32": CLEAN.encode("utf-32"),
    "json lines": "".join(
        json.dumps(dict(zip(EXPECTED, row, strict=True))) + "\n" for row in zip(*EXPECTED.values(), strict=True)
    ),
}


@pytest.mark.parametrize("hints", [{}, {"target": "Label"}, KNOWN], ids=["nothing known", "target", "columns"])
@pytest.mark.parametrize("form", FORMS)
def test_each_saved_form_gives_the_clean_rows(read, form, hints):
    assert read(FORMS[form], **hints) == EXPECTED


@pytest.mark.parametrize("form", ["title", "totals", "units below the header", "cp1252"])
def test_what_is_passed_over_or_guessed_is_said(read, capsys, form):
    read(FORMS[form])
    assert "t.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["Москва", "Санкт-Петербург", "Новосибирск"]),
        ("cp932", ["東京都です", "大阪府から", "ひらがなカタカナ"]),
    ],
)
def test_other_windows_encodings_are_told_from_the_text(read, encoding, words):
    assert read(("city,n\n" + "".join(f"{word},1\n" for word in words)).encode(encoding))["city"] == words


def test_a_given_encoding_applies_only_to_files_that_are_not_unicode(read):
    for encoding in ("cp1250", "utf-8"):
        assert read("city,n\nŁódź,1\n".encode(encoding), encoding="cp1250")["city"] == ["Łódź"]


def test_the_first_accent_may_come_long_after_the_start(read):
    assert read(("a,b\n" + "x,1\n" * 300_000 + "é,2\n").encode("cp1252"))["a"][-1] == "é"


def test_a_late_word_decides_the_code_page(read):
    assert read(("a,b\n" + "x,1\n" * 300_000 + "Москва,2\n").encode("cp1251"))["a"][-1] == "Москва"


@pytest.mark.parametrize("word", ["España", "Genève", "Tromsø", "£5", "€12", "25°C", "m²", "it’s"])
def test_one_western_word_is_enough(read, word):
    assert read(f"a,b\n{word},1\n".encode("cp1252"))["a"] == [word]


def test_a_central_european_table_is_never_misread_in_silence(read, capsys):
    read("city,n\nŁódź,1\n".encode("cp1250"))
    assert "--encoding names another" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("cp1252", b"\x81"), ("utf-16", b"\0\xdc")])
def test_late_bytes_that_do_not_fit_are_refused_with_their_line(read, encoding, damage):
    with pytest.raises(UserError, match=rf"t\.csv, line 400006: this is not {encoding} text.*--encoding"):
        read(("a,b\n" + "Müller,1\n" * 4 + "x,1\n" * 400_000).encode(encoding) + damage)


cell = st.text('ab ,;"\né\t', max_size=6).map(lambda text: f"x{text}y")


@given(rows=st.lists(st.tuples(cell, cell), min_size=1, max_size=12), size=st.integers(1, 60))
def test_any_quoted_text_comes_back_wherever_batches_end(tmp_path_factory, rows, size):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("a", "n", "b"), *((a, n, b) for n, (a, b) in enumerate(rows))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BATCH_CHARACTERS", size)
        table = joined(read_table(path))
    assert list(zip(table["a"], table["b"], strict=True)) == rows


@pytest.mark.parametrize("stray", [['now" she said', '"Fine" then', '"Never closed'], ["or not", 'now"']])
def test_stray_quotes_lose_no_row(read, stray):
    texts = ["Hello, you", '"Call me', *stray, "Bye, now"]
    table = read("".join(f"{'ham' if n % 3 else 'spam'}\t{text}\n" for n, text in enumerate(texts)), "t.tsv")
    assert table["1"] == texts


def test_a_stray_quote_far_down_is_refused_with_its_line(read):
    text = "a\tb\n" + "1\tx\n" * 300_000 + '2\t"oops\n3\tfine\n4\tsaid "he"\n'
    with pytest.raises(UserError, match=r"line 300002: .*--quoted false"):
        read(text)
    assert read(text, quoted=False)["b"][-3:] == ['"oops', "fine", 'said "he"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n\n4,5,6,7\n8,9,0\n1,2,3\n", "line 4: 4 fields, but the header has 3"),
        ('a,b,c\n1,"x\ny",3\n4,5\n8,9,0\n1,2,3\n', "line 4: 2 fields, but the header has 3"),
        ("1,2\n1,2,3\n4,5,6\n7,8,9\n", "line 1: 2 fields, but other rows have 3"),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", "line 2: 3 fields, but the header has 2"),
        ('a,b\n1,"x, y"\n2,"open\n3,z\n4,z\n', "line 3: a quoted field does not end"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ('[{"\\udc00": null}]', "no rows"),
        ('{"a": 1}\n{"a": 2,}\n', "line 2: not valid JSON"),
        ('{"a":' * 100_000, "nested too deeply"),
        (gzip.compress(CLEAN.encode() * 99, mtime=0)[:-20], "cut short"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x02\x03" + bytes(range(256)), "not a table"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        (b"PK\x03\x04junk", "damaged"),
        ("a,b\n" + "é,ü\n" * 5 + "\udcff,1\n", "line 7: this is not utf-8"),
        ("a,b\n1," + "x" * (18 << 20), "line 2: longer than the limit"),
        ("a," * 50_001 + "a\n" + "1," * 50_001 + "1\n", "the limit is 50,000"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("39, State-gov, 1\n50, Private, 0\n", ["0", "1", "2"]),
        ("?,a,1\n50,b,0\n51,b,1\n", ["0", "1", "2"]),
        ("ham,hi\nspam,win\nham,bye\n", ["0", "1"]),
        ("label,text\nham,hi\nspam,win\nham,bye\n", ["label", "text"]),
        ("region,2019,2020,total\nnorth,1,2,3\nsouth,4,5,9\n", ["region", "2019", "2020", "total"]),
        (",a,a, B  c\n0,1,2,3\n1,1,2,3\n", ["unnamed_0", "a", "a_2", "B c"]),
        ("  1.5   2  3\n 10.25  4  5\n", ["0", "1", "2"]),
        ("1,5;2,5\n3,5;4,5\n", ["0", "1"]),
        ("text\nHello, you\nBye\nSo, so, so\nWell\n", ["text"]),
    ],
)
def test_a_header_is_told_from_a_first_row_of_data(read, content, names):
    table = read(content)
    assert list(table) == names
    assert len(table[names[0]]) == content.count("\n") - (names[0] != "0")


R_TABLES = {
    "commas": '"size","kind"\n"a",1.5,"x, y"\n"b",NA,"z"\n"c",2,"z"\n"d",3,"x, y"\n',
    "the default": '"size" "kind"\n"a" 1.5 "x, y"\n"b" NA "z"\n"c" 2 "z"\n"d" 3 "x, y"\n',
    "tabs without quotes": "size\tkind\na\t1.5\tx, y\nb\tNA\tz\nc\t2\tz\nd\t3\tx, y\n",
    "under a comment": "# counts\nsize;kind\na;1.5;x, y\nb;NA;z\nc;2;z\nd;3;x, y\n",
}


@pytest.mark.parametrize("hints", [{}, {"target": "kind"}, {"columns": ["unnamed_0", "size", "kind"]}], ids=str)
@pytest.mark.parametrize("form", R_TABLES)
def test_a_header_that_is_one_name_short_names_the_last_columns(read, form, hints):
    expected = {"unnamed_0": [*"abcd"], "size": ["1.5", "NA", "2", "3"], "kind": ["x, y", "z", "z", "x, y"]}
    assert read(R_TABLES[form], **hints) == expected


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("a b\nr1 1 x\nr2 2 y\nr3 3 x\n", ["x", "y", "x"]),
        ('"a","b"\n"1",5,6\n"2",7,8\n', ["6", "8"]),
        ('"a" "b"\n"1" 0,5 "say \\"hi\\""\n"2" 1,5 "no"\n', ['say "hi"', "no"]),
        ('"a","b"\n"1",5,\n"2",7,\n', [None, None]),
    ],
)
def test_row_names_are_found_whatever_r_was_told(read, content, last):
    assert read(content, columns=["unnamed_0", "a", "b"], target="b")["b"] == last


@pytest.mark.parametrize(
    "rows", ["Ann,1,50\nBob,2,75\n", "0.5,x,u\n0.7,y,v\n", "Ann,x,1\nAnn,y,2\n", "Ann,1.5,\nBob,2.5,7\n"]
)
def test_a_short_header_is_refused_where_the_first_column_may_be_no_row_names(read, rows):
    with pytest.raises(UserError, match=r"line 2: 3 fields, but the header has 2\. Add the missing name"):
        read("name,price\n" + rows, target="price")


def test_a_short_header_that_starts_with_an_id_keeps_it_for_the_column_of_ids(read):
    with pytest.raises(UserError, match="Add the missing name"):
        read("id,price\nP1,1.5,0.1\nP2,2.5,0.2\n", target="price")
    assert read("id\tprice\n1\tP1\t1.5\n2\tP2\t2.5\n", target="price")["id"] == ["P1", "P2"]


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("units", ["$,", "kg,text", "(m/s²),-", "furlongs,", "°C,name"])
def test_units_are_skipped_above_one_column_of_numbers_and_few_rows(read, units, count):
    content, known = f"size,town\n{units}\n" + "1.5,Oslo\n" * count, {"columns": ["size", "town", "y"], "target": "y"}
    assert read(content, **known)["size"] == ["1.5"] * count
    assert len(read_body(content.encode(), "text/csv", **known)) == count + 1


@pytest.mark.parametrize("first", ["unknown,Oslo", "NA,m", ",$"])
def test_a_first_row_with_a_bad_or_missing_number_is_no_row_of_units(read, first):
    assert len(read(f"size,town\n{first}\n" + "1.5,Oslo\n" * 5)["size"]) == 6


def test_settings_override_what_is_inferred(read):
    assert read("1,2\n3,4\n", header=True) == {"1": ["3"], "2": ["4"]}
    assert read("a,b\n3,4\n", header=False) == {"0": ["a", "3"], "1": ["b", "4"]}
    assert read("a:b\n3:4\n", separator=":") == {"a": ["3"], "b": ["4"]}


def test_rows_know_their_lines(tmp_path, small_batches):
    (tmp_path / "t.csv").write_text('Title\n\na,b,c\n1,"two\nlines",3\n\n,,\n' + "4,5,6\n" * 20)
    places = [
        place(slice_rows(batch, row, 1), 0) for batch in read_table(tmp_path / "t.csv") for row in range(len(batch))
    ]
    assert places == [f"{tmp_path / 't.csv'}, line {line}" for line in (4, *range(8, 28))]


def test_parts_may_differ_in_order_case_format_and_header(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(f"{HEADER}\nZoë,007,1.5,yes\n")
    (tmp_path / "b.CSV").write_text("LABEL ;Price;Code;Name;note\nno;2;010;Smith, Jo;x\n")
    (tmp_path / "c.csv.gz").write_bytes(gzip.compress(b"Bob,007,,yes\n"))
    pq.write_table(pa.table({"price": [4.25], "label": ["no"], "name": ["Ann"], "code": [123]}), tmp_path / "d.parquet")
    for marker in ("_SUCCESS", ".a.csv.crc", ".DS_Store", "a.csv.sagemaker-uploaded", "README.md", "e.csv", "x.names"):
        (tmp_path / marker).write_text("" if marker == "e.csv" else "junk")
    assert joined(read_table(tmp_path)) == EXPECTED
    said = capsys.readouterr().err
    assert "'note'" in said and "x.names" in said and "_SUCCESS" not in said


def test_a_part_that_lacks_a_column_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "b.csv").write_text("name,code,label\nAl,1,no\n")
    with pytest.raises(UserError, match=r"b\.csv lacks columns that .*a\.csv has: 'price'"):
        list(read_table(tmp_path))


@pytest.mark.parametrize("header", ["x,y\n", ""])
def test_partition_folders_become_columns(tmp_path, header):
    root = tmp_path / "run=1"
    for folder in ("year=2023/city=S%C3%A3o", "year=2024/city=__HIVE_DEFAULT_PARTITION__"):
        (root / folder).mkdir(parents=True)
        (root / folder / "part-00000").write_text(header + "1,2\n")
    assert list(joined(read_table(root)).items())[2:] == [("year", ["2023", "2024"]), ("city", ["São", None])]


def test_a_workbook_reads_like_its_csv(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "Notes on this export"
    sheet = book.create_sheet("Data")
    for row in (["Sales"], [], list(EXPECTED), ["Zoë", 7, 1.5, "yes"], ["Smith, Jo", "010", 2.0, "no"], []):
        sheet.append([None, *row])
    sheet.append([None, "Bob", "007", None, "yes"])
    sheet.append([None, "Ann", 123, 4.25, "no"])
    sheet["C4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert joined(read_table(tmp_path / "t.xlsx")) == EXPECTED
    with pytest.raises(UserError, match="It has 'Sheet', 'Data'"):
        list(read_table(tmp_path / "t.xlsx", settings=TableSettings(sheet="other")))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/csv", "Zoë,007,1.5"),
        ("text/csv", "Zoë,007,1.5,yes\n"),
        ("text/csv", "Zoë,007,1.5,\n"),
        ("text/csv; charset=utf-8", "PRICE,Name,code\r\n1.5,Zoë,007"),
        ("text/tab-separated-values", "Zoë\t007\t1.5"),
        ("application/json", '{"Name": "Zoë", "code": "007", "price": 1.5}'),
        ("application/json", '["Zoë", "007", 1.5]'),
        ("application/json", '{"instances": [{"features": ["Zoë", "007", 1.5]}]}'),
        ("application/json", '{"name": ["Zoë"], "code": ["007"], "price": [1.5]}'),
        (
            "application/json",
            '{"dataframe_split": {"columns": ["price", "name", "code"], "data": [[1.5, "Zoë", "007"]]}}',
        ),
        ("application/jsonlines", '["Zoë", "007", 1.5, "yes"]\n'),
    ],
)
def test_a_request_of_one_row_gets_trainings_names(kind, body):
    table = joined([read_body(body.encode(), kind, **KNOWN)])
    assert [table[name] for name in ("name", "code", "price")] == [["Zoë"], ["007"], ["1.5"]]


def test_every_row_of_a_request_is_kept():
    assert len(read_body(b"a,1,2\n,,\nb,1,2\nTotal,2,4\n", "text/csv", **KNOWN)) == 4
    assert len(read_body(b"0,1,2\n0,1,2\n5,1,2\n", "text/csv", columns=["0", "1", "2", "3"], target="3")) == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"1,2", "4 columns, or 3 without"),
        (b"", "no rows"),
        (gzip.compress(b"1,2,3", mtime=0), "compressed"),
        (bz2.compress(b"1,2,3", 1), "compressed"),
        (b'[{"a":1},2]', "row 2"),
    ],
)
def test_a_bad_request_is_refused(body, message):
    with pytest.raises(UserError, match=message):
        read_body(body, "text/csv", **KNOWN)


def test_a_header_counts_for_nothing_when_training_had_none(read):
    assert read("age,job\n39,x\n40,y\n", columns=["0", "1", "2"], target="0") == {"1": ["39", "40"], "2": ["x", "y"]}


def test_a_column_is_found_by_name_or_index():
    names = ["Sepal Length", "x", "X", "1"]
    assert [find_column(names, wanted) for wanted in ("sepal_length", "X", "1", "0", "-2")] == [
        names[i] for i in (0, 2, 3, 0, 2)
    ]
    with pytest.raises(UserError, match=r"Did you mean 'Sepal Length'\? Its columns are 'Sepal Length', 'x'"):
        find_column(names, "Sepal Lenght")


def test_the_target_comes_first_only_without_a_header(capsys):
    bare = read_body(b"1,2\n3,4", "text/csv")
    assert not origin(bare).header
    assert find_target(bare, None) == "0"
    assert "first column is the target" in capsys.readouterr().err
    with pytest.raises(UserError, match="--target NAME"):
        find_target(read_body(b"a,b\n3,4", "text/csv"), None)


def test_headers_of_files_joined_end_to_end_are_left_out_and_that_is_said_once(read, capsys):
    for _ in range(2):
        assert read(CLEAN + CLEAN) == {name: cells * 2 for name, cells in EXPECTED.items()}
    assert capsys.readouterr().err.count("line 6: left out 1 rows that repeat the header") == 1


@pytest.mark.parametrize(
    ("files", "channel", "read_from"),
    [
        (["train.csv", "test.csv", "sample_submission.csv"], "train", [0]),
        (["train/0.csv", "train/1.csv", "dev/0.csv"], "validation", [2]),
        (["a_test.csv", "a_training.csv", "b.csv", "c.csv"], "train", [0, 1, 2, 3]),
        (["env=dev/0.csv", "env=test/0.csv"], "train", [0, 1]),
        (["test.csv", "train.csv"], "input", [0, 1]),
    ],
)
def test_a_channel_does_not_take_the_test_rows_beside_its_own(tmp_path, files, channel, read_from):
    for number, name in enumerate(files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"file,x\n{number},1\n")
    assert joined(read_table(Channel(channel, tmp_path)))["file"] == list(map(str, read_from))


def test_quotes_may_be_escaped_as_spark_does(read):
    found = read('text,path,n\n"say \\"hi\\", ok",C:\\a,1\n"a, b",\\N,2\n')
    assert found == {"text": ['say "hi", ok', "a, b"], "path": ["C:\\a", "\\N"], "n": ["1", "2"]}


def test_stray_quotes_far_into_a_file_do_not_swallow_the_rows_between_them(read, monkeypatch):
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 50)
    start = "label\ttext\n" + "a\tplain words\n" * 10
    content = start + 'b\t"he is 5\nb\tother\nb\ttall 6"\n'
    with pytest.raises(UserError, match=r"line 12: a quote opens here and closes on line 14.*--quoted false"):
        read(content)
    assert [len(read(content, quoted=quoted)["text"]) for quoted in (False, True)] == [13, 11]
    assert read(start + 'b\t"two\nlines"\n')["text"][-1] == "two\nlines"


@pytest.mark.parametrize(
    "words",
    [
        ["Malmö", "Västerås", "Umeå", "Gävle"],
        ["größe", "Zürich", "Köln", "Besançon", "sí"],
        ["5 €", "café", "naïve", "it’s"],
        ["Århus", "perché più così"],
    ],
)
def test_a_few_western_words_in_many_rows_are_not_taken_for_another_alphabet(read, words):
    assert read(("a,b\n" + "".join(f"{word},1\n" for word in words * 40)).encode("cp1252"))["a"] == words * 40
