import gzip
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.media import reviews, write_records
from wellcar.job.channel import Channel
from wellcar.tasks.detect import detect_task

ROWS = reviews(60)
PROSE = "".join(f"{text.capitalize()}{', too' * (n % 3)}.\n" for n, (text, _) in enumerate(ROWS))
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def detect(path, **values):
    return detect_task(Channel("train", path), values)


def lines(header, pattern):
    return header + "".join(pattern.format(n=n, text=text, label=label) + "\n" for n, (text, label) in enumerate(ROWS))


@pytest.mark.parametrize(
    ("name", "content", "target", "task"),
    [
        ("a.csv", lines("review,stars\n", "{text},{label}"), "stars", "text"),
        ("a.csv", lines("review_id;review;stars\n", "{n};{text};{label}"), "stars", "text"),
        ("a.tsv", lines("", "{label}\t{text}"), None, "text"),
        ("a.txt", lines("", "{label}\t{text}"), None, "text"),
        ("a.csv", lines("review,stars\n", "这家餐厅的菜非常好吃我很喜欢{n},{label}"), "stars", "text"),
        ("a.csv", lines("age,review,stars\n", "{n},{text},{label}"), "stars", "tabular"),
        ("a.csv", lines("review,price\n", "{text},{n}.5"), "price", "text"),
        ("a.csv", lines("id,review,price\n", "{n},{text},{n}.5"), "price", "text"),
        ("a.csv", lines("shop_id,review,price\n", "{label},{text},{n}.5"), "price", "tabular"),
        ("a.csv", lines("review,tags\n", "{text},{label}|other"), "tags", "text"),
        ("a.csv", lines("lang,article,summary\n", "en,{text},so {text}"), "summary", "text"),
        ("a.csv", lines("words,tags\n", '"[{n}, 8, 9]","[0, 1, 0]"'), "tags", "text"),
        ("a.csv", lines("kind,stars\n", "one of very few long categories,{label}"), "stars", "tabular"),
        ("a.csv", lines("review,stars\n", "{text},{label}"), "misspelt", "tabular"),
        ("a.csv", lines("photo,stars\n", "absent{n}.jpg,{label}"), "stars", "tabular"),
        ("a.txt", lines("", "{label},{n},red"), None, "tabular"),
        ("a.txt", lines("", "{label} red round"), None, "tabular"),
        ("a.txt", lines("", "1  {n}.25   7"), None, "tabular"),
        ("a.txt", PROSE, None, "lm"),
        ("a.md", PROSE, None, "lm"),
        ("a.txt", PROSE, "0", "tabular"),
        ("a.jsonl", "{not json", None, "tabular"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_is_told_by_what_it_holds(tmp_path, name, content, target, task):
    (tmp_path / name).write_text(content)
    assert detect(tmp_path / name, target=target) == detect(tmp_path, target=target) == task


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"prompt": "a", "completion": "b"},
        {"instruction": "a", "output": "b"},
        {"instruction": "a", "context": "", "response": "b", "category": "c"},
        {"text": "a", "id": 1},
    ],
)
def test_chats_and_documents_are_for_a_language_model(tmp_path, record):
    assert detect(write_records(tmp_path / "a.jsonl", [record] * 3)) == "lm"


def test_labelled_text_is_found_in_every_table_format(tmp_path):
    records = [{"text": text, "label": label} for text, label in ROWS]
    write_records(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(lines("text,label\n", "{text},{label}").encode()))
    (tmp_path / "a.csv").write_text(lines("text,label\n", "{text},{label}"), "utf-16")
    book = openpyxl.Workbook()
    for row in [("text", "label"), *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert {file.name: detect(file, target="label") for file in tmp_path.iterdir()} == {
        file.name: "text" for file in tmp_path.iterdir()
    }


@pytest.mark.parametrize(
    ("names", "task"),
    [
        (["cat/1.JPG", "dog/1.png", "README.md"], "image"),
        (["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"], "image"),
        (["digits.npz"], "image"),
        (["sales.csv", "plot.png"], "tabular"),
    ],
)
def test_a_folder_is_told_by_most_of_its_files(tmp_path, names, task):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1,2\n")
    assert detect(tmp_path) == task


def test_a_table_of_images_that_exist_is_for_the_image_task(tmp_path):
    (tmp_path / "0.jpg").touch()
    (tmp_path / "a.csv").write_text(lines("photo,stars\n", "{n}.jpg,{label}"))
    assert detect(tmp_path / "a.csv") == "image"


def test_a_setting_that_only_one_task_has_decides(tmp_path):
    (tmp_path / "a.csv").write_text(lines("age,review,stars\n", "{n},{text},{label}"))
    assert detect(tmp_path, target="stars", text_columns="review") == "text"


def test_scored_text_is_a_table_if_the_settings_say_so(tmp_path):
    (tmp_path / "a.csv").write_text(lines("review,price\n", "{text},{n}.5"))
    assert detect(tmp_path, target="price", categorical="review") == "tabular"


@pytest.mark.parametrize("values", [{"problem": "multi_label"}, {"label_separator": "/"}])
def test_several_labels_ask_for_the_text_task_unless_the_inputs_are_images(tmp_path, values):
    (tmp_path / "a.csv").write_text(lines("photo,stars\n", "{n}.jpg,{label}"))
    assert detect(tmp_path / "a.csv", **values) == "text"
    (tmp_path / "0.jpg").touch()
    assert detect(tmp_path / "a.csv", **values) == "image"


def test_the_given_encoding_counts(tmp_path):
    (tmp_path / "a.csv").write_text(lines("text,Łódź\n", "{text},{label}"), "cp1250")
    assert detect(tmp_path, target="Łódź", encoding="cp1250") == "text"


def test_an_ordinary_table_is_told_without_heavy_imports(tmp_path):
    (tmp_path / "a.csv").write_text(lines("", "{n}, Never married, Sales, White, Male, {label}"))
    code = (
        "import sys, pathlib; from wellcar.tasks import detect, catalogue;"
        "print(detect.detect_task(detect.Channel('train', pathlib.Path(sys.argv[1])), {}));"
        "[catalogue.settings_class(name) for name in ('image', 'text', 'lm')];"
        "print(sys.modules.keys() & {'torch', 'pyarrow', 'numpy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["tabular", "set()"]
