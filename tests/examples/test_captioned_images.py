from pathlib import Path

import pytest
from captioned_images import CaptionedImages, DataError, read_folder
from PIL import Image

CAPTION = "a café, at night"


def folder_with(name, content):
    Image.new("L", (5, 9)).save("A.PNG")
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.txt", f"\ufeff{CAPTION}\r\n"),
        ("A.txt", CAPTION.encode("utf-16")),
        ("metadata.jsonl", f'\ufeff{{"file_name": "A.PNG", "text": "{CAPTION}"}}\r\n\r\n'),
        ("metadata.csv", f'file_name,text\nA.PNG,"{CAPTION}"\n,\n'),
        ("metadata.csv", f"\ufeffCaption; File_Name\r\n{CAPTION};A.PNG\r\n"),
    ],
)
def test_each_layout_gives_the_same_example(name, content):
    assert read_folder(folder_with(name, content)) == [(Path("A.PNG"), CAPTION)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.txt", "", "A.PNG has no caption"),
        ("A.txt", CAPTION.encode("cp1252"), "A.txt is not UTF-8"),
        ("metadata.jsonl", "\n{", "line 2, is not JSON"),
        ("metadata.jsonl", '{"file_name": "A.PNG"}', "line 1, needs"),
        ("metadata.jsonl", '{"file_name": "B.png", "text": ""}', "B.png cannot be read"),
        ("metadata.csv", f"file_name,text\nA.PNG,{CAPTION}", "line 2, has more cells"),
        ("metadata.csv", "", "no captioned images"),
    ],
)
def test_a_bad_folder_is_named_before_training(name, content, message):
    with pytest.raises(DataError, match=message):
        read_folder(folder_with(name, content))


def test_an_image_becomes_a_square_on_white_between_minus_one_and_one():
    Image.new("RGBA", (5, 9), (0, 0, 0, 0)).save("clear.png")
    pixels = CaptionedImages([(Path("clear.png"), "")], 4)[0]["pixel_values"]
    assert pixels.shape == (3, 4, 4)
    assert (pixels == 1).all()
