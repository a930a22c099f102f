import csv
import io
import json
import random

import pytest

from splitreel.errors import DataError
from splitreel.training.captions import find_clips
from splitreel.training.options import TrainOptions

CAPTIONS = {"a.mp4": 'café, "noir"; chaud', "sub/B 2.MOV": "two\tparts | one line"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in (*CAPTIONS, "._a.mp4"):
        (tmp_path / name).touch()
    return tmp_path


def found(folder, encoding=None):
    return {clip.path.relative_to(folder).as_posix(): clip.caption for clip in find_clips(folder, encoding)}


@pytest.mark.parametrize("seed", range(60))
def test_captions_are_read_as_people_and_spreadsheets_save_them(folder, seed):
    draw = random.Random(seed)
    encoding, end = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), draw.choice(["\n", "\r\n"])
    columns = [
        draw.choice(["file_name", "File Name", " video", "PATH"]),
        draw.choice(["text", "Caption ", "prompt"]),
        "id",
    ]
    spell = draw.choice([str, str.lower, "./{}".format, lambda name: name.replace("/", "\\")])
    rows = [dict(zip(columns, (spell(name), caption, 7), strict=True)) for name, caption in CAPTIONS.items()]
    if seed % 3 == 0:
        for name, caption in CAPTIONS.items():
            (folder / name).with_suffix(draw.choice([".txt", ".TXT"])).write_bytes((caption + end).encode(encoding))
    elif seed % 3 == 1:
        (folder / "metadata.jsonl").write_bytes(
            "".join(json.dumps(row, ensure_ascii=False) + 2 * end for row in rows).encode(encoding)
        )
    else:
        separator, text = draw.choice(",;\t"), io.StringIO()
        text.write(draw.choice(["", f"sep={separator}{end}", f"My clips{separator}{end}{end}"]))
        writer = csv.DictWriter(text, draw.sample(columns, 3), delimiter=separator, lineterminator=end)
        writer.writeheader(), writer.writerows([*rows, {}])
        (folder / draw.choice(["metadata.csv", "Metadata.CSV"])).write_bytes(text.getvalue().encode(encoding))
    assert found(folder, draw.choice(["cp1252", encoding if encoding == "cp1252" else None])) == CAPTIONS


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "iso2022_jp", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(folder, encoding):
    (folder / "a.txt").write_bytes("赤い猫 2".encode(encoding))
    (folder / "sub/B 2.txt").write_text("青い犬", "utf-8")
    with pytest.raises(DataError, match=r"a\.txt .*is not .*UTF-8.*--encoding"):
        found(folder)
    assert found(folder, encoding) == {"a.mp4": "赤い猫 2", "sub/B 2.MOV": "青い犬"}


def test_bytes_that_are_valid_in_utf8_and_the_named_encoding_are_refused(folder):
    (folder / "a.txt").write_text("一只猫", "gbk")
    with pytest.raises(DataError, match=r"a\.txt could be .* in UTF-8 or '一只猫' in gbk"):
        found(folder, "gbk")


def test_an_unknown_encoding_is_refused():
    for name in ("klingon", "base64"):
        with pytest.raises(ValueError, match="no text encoding"):
            TrainOptions(encoding=name)


def test_a_still_is_a_clip_unless_it_is_a_videos_thumbnail(folder):
    for name in ("a.txt", "sub/B 2.txt", "a.jpg", "c.PNG", "c.txt", "README.txt"):
        (folder / name).write_text("one")
    assert set(found(folder)) == {*CAPTIONS, "c.PNG"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": "one"}, "B 2.MOV has no caption"),
        ({"a.txt": "one", "sub/B 2.txt": "two", "c.txt": "three", "c.braw": ""}, "c.braw has a caption, and is no"),
        ({"a.txt": " \n", "sub/B 2.txt": "two"}, "a.txt is empty"),
        ({"metadata.csv": "file,text\nc.mp4,one"}, "line 2: there is no clip 'c.mp4'"),
        ({"metadata.csv": "file,text\na.mp4,one, and more"}, "line 2: more cells than columns"),
        ({"metadata.csv": "file,text,\na.mp4,one, and more"}, "line 2: more cells than columns"),
        ({"metadata.csv": "file,text\na.mp4"}, "line 2: a clip needs a file name and a caption"),
        ({"metadata.csv": 'file,text\na.mp4,"one\nsub/B 2.MOV,two'}, "line 3: unexpected end"),
        ({"metadata.csv": "a.mp4,one"}, "needs a header"),
        ({"metadata.csv": "file,text,caption\na.mp4,one,two"}, "both 'text' and 'caption'"),
        ({"metadata.jsonl": '\n{"file": "a.mp4", '}, "line 2 is not JSON"),
        ({"metadata.jsonl": '{"file": "a.mp4", "text": ["one"]}'}, "as text"),
        ({"metadata.jsonl": "", "metadata.csv": ""}, "keep one"),
    ],
)
def test_what_is_missing_or_ambiguous_is_named(folder, files, cause):
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(DataError, match=cause):
        find_clips(folder)


def test_linked_folders_and_decomposed_accents_are_followed(tmp_path):
    (tmp_path / "data").mkdir(), (tmp_path / "elsewhere").mkdir(), (tmp_path / "elsewhere/cafe\u0301.ts").touch()
    (
        (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere"),
        (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "data"),
    )
    (tmp_path / "data/metadata.csv").write_text("file,text\nmore/caf\u00e9.ts,one")
    assert found(tmp_path / "data") == {"more/cafe\u0301.ts": "one"}
