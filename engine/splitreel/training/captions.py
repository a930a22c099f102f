"""Finds a folder's clips and their captions, in a .txt beside each clip or in one metadata.csv or metadata.jsonl."""

import codecs
import csv
import io
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitreel.errors import DataError
from splitreel.media.stills import STILL_SUFFIXES

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg", ".gif"}
VIDEO_SUFFIXES |= {".ts", ".mts", ".m2ts", ".flv", ".ogv", ".3gp", ".3g2", ".mxf", ".vob", ".dv", ".apng"}
CLIP_SUFFIXES = VIDEO_SUFFIXES | STILL_SUFFIXES
TEXT_SUFFIXES = {"", ".txt", ".md", ".json", ".jsonl", ".csv"}
FILE_COLUMNS = ("filename", "file", "video", "videopath", "videofile", "filepath", "path", "clip")
CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
HEADER_ROWS = 20  # a spreadsheet may have a title above its header
NEEDED_COLUMNS = "one column for the clip (file_name, video or path) and one for its caption (text, caption or prompt)"

Row = tuple[int, Any, Any]  # line, file, caption


class Clip(NamedTuple):
    """Pairs a video or a still image with its caption."""

    path: Path
    caption: str


def find_clips(folder: Path, encoding: str | None = None) -> list[Clip]:
    """Gives the clips in the order of their paths. Every clip needs a caption, and every listed caption a clip."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    files = list(_files_under(folder, set()))
    by_name: dict[str, list[Path]] = {}
    for path in files:
        by_name.setdefault(_normalized(path.relative_to(folder).as_posix()), []).append(path)
    tables = [path for name in ("metadata.csv", "metadata.jsonl") for path in by_name.get(name, ())]
    if len(tables) > 1:
        raise DataError(f"{folder} has both {tables[0].name} and {tables[1].name}: keep one")
    videos = _without_thumbnails([path for path in files if path.suffix.lower() in CLIP_SUFFIXES])

    def find(name: str, problem: str) -> Path:
        matches = by_name.get(_normalized(name), [])
        if (folder / name) in matches or (not matches and Path(name).is_absolute() and Path(name).is_file()):
            return folder / name
        if len(matches) != 1:
            raise DataError(problem)
        return matches[0]

    clips = []
    if tables:
        table = tables[0]
        read_rows = _csv_rows if table.suffix.lower() == ".csv" else _json_rows
        for line, name, caption in read_rows(table, _read(table, encoding)):
            if not all(isinstance(cell, str) and cell.strip() for cell in (name, caption)):
                raise DataError(f"{table}, line {line}: a clip needs a file name and a caption, as text")
            name = Path(name.strip().replace("\\", "/")).as_posix()
            clips.append(Clip(find(name, f"{table}, line {line}: there is no clip {name!r}"), caption.strip()))
        if unlisted := sorted(set(videos) - {clip.path for clip in clips}):
            log.warning("%d clips are not in %s, and are left out: %r first", len(unlisted), table, unlisted[0].name)
    else:
        for video in videos:
            name = video.relative_to(folder).with_suffix(".txt").as_posix()
            text = find(name, f"{video} has no caption: add {Path(name).name}, or a metadata.csv")
            if not (caption := _read(text, encoding).strip()):
                raise DataError(f"{text} is empty")
            clips.append(Clip(video, caption))
        _check_lone_captions(files, clips)
    if not clips:
        raise DataError(f"{folder} has no clips ({', '.join(sorted(CLIP_SUFFIXES))})")
    return sorted(clips)


def _stem(path: Path) -> str:
    return _normalized(str(path.with_suffix("")))


def _without_thumbnails(paths: list[Path]) -> list[Path]:
    """Downloaders save a video's thumbnail under the video's own name."""
    videos = {_stem(path) for path in paths if path.suffix.lower() in VIDEO_SUFFIXES}
    return [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES or _stem(path) not in videos]


def _check_lone_captions(files: list[Path], clips: list[Clip]) -> None:
    """Refuses a captioned file of an unknown kind, which would otherwise be left out of the training."""
    used = {_stem(clip.path) for clip in clips}
    lone = {_stem(path): path for path in files if path.suffix.lower() == ".txt" and _stem(path) not in used}
    for path in files:
        if _stem(path) in lone and path.suffix.lower() not in TEXT_SUFFIXES:
            raise DataError(f"{path} has a caption, and is no kind of clip that is read: convert it, or move it away")
    if lone:
        log.warning("%d text files belong to no clip: %r first", len(lone), next(iter(lone.values())).name)


def _normalized(name: str) -> str:
    """Makes names comparable: Windows ignores letter case, and macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).lower()


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and leaves out hidden files such as macOS's ._ ones."""
    seen.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files_under(path, seen)


def _read(path: Path, encoding: str | None) -> str:
    """Reads UTF-8, or what a byte-order mark says. `encoding` is for the other files, so a folder may have both."""
    data = path.read_bytes()
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = _decoded(data, "utf-16" if utf16 else "utf-8")
    other = _decoded(data, encoding) if encoding and not (text and utf16) else None
    # A short text in a double-byte encoding can be valid UTF-8 by chance, and then reads as two-byte characters.
    if text and other and text != other and len(other) < len(data) and max(text) < "\u0800":
        readings = f"{text[:40]!r} in UTF-8 or {other[:40]!r} in {encoding}"
        raise DataError(f"{path} could be {readings}: save it as UTF-8 with a byte-order mark")
    if (text := other if text is None else text) is None:
        tried = f"UTF-8, UTF-16 or {encoding}" if encoding else "UTF-8, or UTF-16 with a byte-order mark"
        problem = f"has NUL bytes, and is not text in {tried}" if b"\0" in data else f"is not {tried}"
        raise DataError(f"{path} {problem}: save it as UTF-8, or give its --encoding (gbk, shift_jis, cp1252...)")
    return text.removeprefix("\ufeff")


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except UnicodeError:
        return None
    # Unmarked UTF-16 and ISO-2022 can be valid UTF-8, and then have NULs or this escape sequence.
    return None if "\0" in text or "\x1b$" in text else text


def _columns(names: Iterable[str], place: str) -> tuple[int, int] | None:
    """Gives the positions of the file column and the caption column, or None if either is missing."""
    names = list(names)
    plain = [re.sub(r"[\W_]", "", name).lower() for name in names]
    found = [[at for at, name in enumerate(plain) if name in known] for known in (FILE_COLUMNS, CAPTION_COLUMNS)]
    if not all(found):
        return None
    for first, *others in found:
        if others:
            raise DataError(f"{place} has both {names[first]!r} and {names[others[0]]!r}: rename the one not to read")
    return found[0][0], found[1][0]


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
        columns, width = None, 0
        try:
            for cells in reader:
                if columns is None:
                    if reader.line_num > HEADER_ROWS:
                        break
                    columns = _columns(cells, str(path))
                    width = max((at + 1 for at, name in enumerate(cells) if name.strip()), default=0)
                elif any(map(str.strip, cells[width:])):
                    raise DataError(f"{path}, line {reader.line_num}: more cells than columns; quote the caption")
                elif any(map(str.strip, cells)):
                    cells += [""] * width
                    yield reader.line_num, cells[columns[0]], cells[columns[1]]
        except csv.Error as error:
            if columns is not None:
                raise DataError(f"{path}, line {reader.line_num}: {error}") from error
        if columns is not None:
            return
    raise DataError(f"{path} needs a header with {NEEDED_COLUMNS}")


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {number} is not JSON: {error}") from error
        if not isinstance(entry, dict) or (columns := _columns(entry, f"{path}, line {number}")) is None:
            raise DataError(f"{path}, line {number} needs {NEEDED_COLUMNS.replace('column', 'key')}")
        values = list(entry.values())
        yield number, values[columns[0]], values[columns[1]]
