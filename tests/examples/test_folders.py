import io
import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from finetuning.folders import read_folder
from finetuning.pictures import DataError, Example

pytestmark = pytest.mark.slow

CAPTION = "a café, at night"


def encoded(format):
    buffer = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(buffer, format)
    return buffer.getvalue()


PNG, JPEG = encoded("PNG"), encoded("JPEG")


def folder_with(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path()


def jsonl(captions):
    return "\n".join(json.dumps({"file_name": n, "text": t}) for n, t in captions.items())


def read(files, **options):
    return [(e.source.as_posix(), e.caption) for e in read_folder(folder_with(files), **options)]


def problems(files, **options):
    with pytest.raises(DataError) as caught:
        read_folder(folder_with(files), **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.txt", f"\ufeff{CAPTION}\r\n"),
        ("A.TXT", CAPTION.encode("utf-16")),
        ("metadata.jsonl", f'\ufeff{{"file_name": "A.PNG", "text": "{CAPTION}"}}\r\n\r\n'),
        ("metadata.jsonl", f'{{"prompt": "{CAPTION}", "file_name": "./A.PNG", "id": 3}}'),
        ("metadata.csv", f'file_name,text\nA.PNG,"{CAPTION}"\n,\n'),
        ("Metadata.CSV", f"\ufeffCaption; File_Name\r\n{CAPTION};A.PNG\r\n"),
    ],
)
def test_each_layout_gives_the_same_example(name, content):
    folder = folder_with({"A.PNG": PNG, name: content})
    assert read_folder(folder) == [Example(Path("A.PNG"), CAPTION, 1)]


@pytest.mark.parametrize("number", ["0", "1.50"])
def test_a_numeric_caption_stays_as_written(number):
    row = f'{{"file_name": "a.png", "text": {number}}}'
    assert read({"a.png": PNG, "metadata.jsonl": row}) == [("a.png", number)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.txt", "text", "A.PNG has no caption. Write one in A.txt"),
        ("A.txt", " \r\n", "A.PNG has no caption"),
        ("A.txt", CAPTION.encode("cp1252"), "A.txt is not UTF-8"),
        ("metadata.jsonl", "\n{", "line 2, is not JSON"),
        ("metadata.jsonl", '{"text": "a"}', 'line 1, needs a "file_name"'),
        ("metadata.jsonl", '{"file_name": "A.PNG"}', "A.PNG has no caption"),
        ("metadata.jsonl", jsonl({"A.PNG": None}), "A.PNG has no caption"),
        ("metadata.jsonl", jsonl({"A.PNG": float("nan")}), "A.PNG has no caption"),
        ("metadata.jsonl", jsonl({"A.PNG": ["a", "b"]}), "line 1, .* Write one string"),
        ("metadata.jsonl", jsonl({"A.PNG": "a", "B.png": "b"}), "B.png is absent"),
        ("metadata.csv", f"file_name,text\nA.PNG,{CAPTION}", "line 2, has more cells"),
        ("metadata.csv", 'file_name,text\nA.PNG,"open', "line 2, is not CSV"),
        ("metadata.csv", "file_name,text\nA.PNG,", "A.PNG has no caption"),
        ("metadata.csv", f"file_name,text,\nA.PNG,{CAPTION}", "line 2, has more cells"),
        ("metadata.csv", "My photos\nfile_name,text\nA.PNG,a", r"starts with \['my photos'\]"),
        ("metadata.csv", "file_name,label\nA.PNG,a", "Make its first line file_name,text"),
        ("metadata.csv", "", "Make its first line file_name,text"),
    ],
)
def test_a_bad_folder_is_named_before_training(name, content, message):
    with pytest.raises(DataError, match=message):
        read_folder(folder_with({"A.PNG": PNG, name: content}))


def test_a_folder_without_pictures_is_refused():
    with pytest.raises(DataError, match="holds no images"):
        read({"notes.txt": "none yet"})
    with pytest.raises(DataError, match="nowhere is not a folder"):
        read_folder(Path("nowhere"))


def test_every_problem_is_in_one_error():
    files = {"good.png": PNG, "cut.jpg": JPEG[:-500], "empty.png": "", "unlisted.png": PNG}
    rows = {"good.png": "a", "cut.jpg": "b", "empty.png": "", "gone.png": "c"}
    assert [line.split()[:3] for line in problems(files | {"metadata.jsonl": jsonl(rows)})] == [
        ["cut.jpg", "cannot", "be"],
        ["empty.png", "cannot", "be"],
        ["gone.png", "is", "absent."],
        ["empty.png", "has", "no"],
        ["unlisted.png", "has", "no"],
    ]


def test_a_long_list_of_problems_ends_in_a_count():
    lines = problems({f"{number:02}.png": PNG for number in range(13)})
    assert [line.split()[0] for line in lines[:-1]] == [f"{n:02}.png" for n in range(10)]
    assert lines[-1] == "... and 3 more."


@pytest.mark.parametrize(
    "captions", [{"a.txt": "a"}, {"metadata.jsonl": jsonl({"a.png": "a", "clip.mp4": "b"})}]
)
def test_strays_are_left_out(captions):
    strays = [".DS_Store", "Thumbs.db", "._a.png", "__MACOSX/b.png", "notes.txt", "clip.mp4"]
    strays += ["x.png/notes.txt", ".ipynb_checkpoints/a.png", ".ipynb_checkpoints/metadata.csv"]
    assert read({"a.png": PNG} | captions | dict.fromkeys(strays, "junk")) == [("a.png", "a")]


def test_the_folder_itself_may_be_hidden_or_have_brackets():
    folder_with({".cache/[v2]/a.png": PNG})
    assert read_folder(Path(".cache/[v2]"), "a") == [Example(Path(".cache/[v2]/a.png"), "a")]


def test_a_format_that_is_not_read_is_named_unless_it_has_been_converted():
    files = {"a.HEIC": "", "b.NEF": encoded("TIFF"), "c.heic": "", "c.jpg": JPEG, "d.wmv": ""}
    lines = problems(files, caption="a dog", videos=True)
    assert [line.split()[0] for line in lines] == ["a.HEIC", "b.NEF", "d.wmv"]
    assert all("Convert it to" in line for line in lines)


def test_a_video_without_pyav_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in problems({"a.mp4": ""}, caption="a dog", videos=True)[0]


def test_a_given_caption_overrides_the_caption_files():
    files = {"a.png": PNG, "b.png": PNG, "a.txt": "other", "metadata.jsonl": "not JSON"}
    assert read(files, caption="sks dog") == [("a.png", "sks dog"), ("b.png", "sks dog")]


def test_file_names_are_relative_to_their_metadata_however_they_are_spelt():
    files = {
        "cats/new/a.png": PNG,
        "cats/metadata.csv": "file_name,text\nnew\\a.png,a cat",
        "dogs/cafe\u0301.png": PNG,
        "dogs/metadata.jsonl": jsonl({"../dogs/caf\u00e9.png": "a dog"}),
    }
    assert read(files) == [("cats/new/a.png", "a cat"), ("dogs/cafe\u0301.png", "a dog")]


def test_only_the_train_split_is_trained_on():
    files = {f"{split}/a.png": PNG for split in ("train", "test")}
    files |= {f"{split}/metadata.jsonl": jsonl({"a.png": split}) for split in ("train", "test")}
    assert read(files) == [("train/a.png", "train")]
    assert read(files, caption="sks dog") == [("train/a.png", "sks dog")]


def test_jsonl_wins_over_csv_and_txt():
    files = {"a.png": PNG, "a.txt": "txt", "metadata.csv": "file_name,text\na.png,csv"}
    assert read(files | {"metadata.jsonl": jsonl({"a.png": "jsonl"})}) == [("a.png", "jsonl")]


def test_the_order_is_that_of_the_names_whatever_the_order_of_files_or_rows():
    names = ["b.png", "a/z.png", "C.png", "10.png", "2.png"]
    files = dict.fromkeys(names, PNG) | {"metadata.jsonl": jsonl(dict.fromkeys(names, "a"))}
    expected = [(name, "a") for name in ("10.png", "2.png", "C.png", "a/z.png", "b.png")]
    assert read(files) == expected
    assert read(files, caption="a") == expected
