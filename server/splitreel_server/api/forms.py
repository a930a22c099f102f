"""Reads a multipart or URL-encoded form into the fields that the same request would have in JSON."""

import json
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import MultipartParser, parse_options_header

from splitreel.schema import unique_keys

MAX_FIELDS = 2000  # Each item of a list is a field, and there may be 1,000 timesteps.
MAX_DEPTH = 16
NAME_ESCAPES = {b"%22": b'"', b"%0D": b"\r", b"%0A": b"\n"}  # as the HTML standard writes a part's name
Pairs = list[tuple[str, str]]


class _Parts:
    """Collects a multipart body's parts. Starlette's reader would guess at encodings and accept a truncated body."""

    def __init__(self, body: bytes, boundary: bytes) -> None:
        self.parts: list[tuple[dict[bytes, bytes], bytearray]] = []
        self.closed = False
        self._header_name, self._header_value = bytearray(), bytearray()
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self.parts[-1][1].extend(data[start:end]),
                "on_end": self._close,
            },
        )
        parser.write(body)

    def _begin_part(self) -> None:
        if len(self.parts) == MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        self.parts.append(({}, bytearray()))

    def _end_header(self) -> None:
        headers, _ = self.parts[-1]
        headers[bytes(self._header_name).lower()] = bytes(self._header_value).strip()
        self._header_name.clear()
        self._header_value.clear()

    def _close(self) -> None:
        self.closed = True


def read_multipart(body: bytes, content_type: str) -> dict[str, Any]:
    if not (boundary := _parameter(content_type, b"boundary")):
        raise ValueError("its Content-Type names no boundary")
    collected = _Parts(body, boundary)
    if not collected.closed:
        raise ValueError("it has no closing boundary, so it may have been cut short")
    return _nest([_read_part(headers, bytes(content)) for headers, content in collected.parts])


def _read_part(headers: dict[bytes, bytes], content: bytes) -> tuple[str, str]:
    if not (escaped := _parameter(headers.get(b"content-disposition"), b"name")):
        raise ValueError("a part has no name")
    for escape, character in NAME_ESCAPES.items():
        escaped = escaped.replace(escape, character)
    name = _decode(escaped, "a field's name")
    if name.startswith("input_reference") and content:
        return name, "a file"  # The caller refuses this field with a better message than that it is not text.
    if headers.get(b"content-transfer-encoding", b"binary").lower() not in (b"7bit", b"8bit", b"binary"):
        raise ValueError(f"{name[:80]!a} has a Content-Transfer-Encoding: send it as plain UTF-8")
    return name, _decode(content, ascii(name[:80]), _parameter(headers.get(b"content-type"), b"charset"))


def read_urlencoded(body: bytes, content_type: str) -> dict[str, Any]:
    text, charset = body.decode("utf-8-sig"), _parameter(content_type, b"charset")
    if text.lstrip().startswith("{"):
        raise ValueError("it looks like JSON, so send the header Content-Type: application/json")
    if text.count("&") >= MAX_FIELDS:
        raise ValueError(f"it has more than {MAX_FIELDS} fields")
    pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
    return _nest([(name, _decode(value.encode(), ascii(name[:80]), charset)) for name, value in pairs])


def _parameter(header: str | bytes | None, name: bytes) -> bytes | None:
    return parse_options_header(header)[1].get(name)


def _decode(data: bytes, what: str, charset: bytes | None = None) -> str:
    """Text in another encoding can be valid UTF-8 by chance, so a declared charset and UTF-16's zeros count too."""
    declared_otherwise = charset is not None and charset.lower() not in (b"utf-8", b"utf8")
    refusal = ValueError(f"{what} is not UTF-8 text")
    if b"\0" in data or (declared_otherwise and not data.isascii()):
        raise refusal
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise refusal from error


def _nest(pairs: Pairs) -> dict[str, Any]:
    """Builds lists from names such as `timesteps[]`, and objects from names such as `metadata[key]`."""
    repeats_timesteps = sum(name == "timesteps" for name, _ in pairs) > 1  # as httpx and requests write a list
    fields: dict[str, Any] = {}
    for name, value in pairs:
        # A form cannot say null, so a blank box is a field left out. An empty negative prompt is a value.
        if value == "" and name not in ("prompt", "negative_prompt") and not name.endswith("]"):
            continue
        _insert(fields, "timesteps[]" if name == "timesteps" and repeats_timesteps else name, value)
    if isinstance(fields.get("metadata"), str):
        try:
            fields["metadata"] = json.loads(fields["metadata"], object_pairs_hook=unique_keys)
        except ValueError as error:
            raise ValueError(f"metadata must be a JSON object, or fields named metadata[KEY] ({error})") from error
    return fields


def _insert(fields: dict[str, Any], name: str, value: str) -> None:
    field, bracket, rest = name.partition("[")
    path = [field, *rest[:-1].split("][")] if bracket and rest.endswith("]") else [name]
    is_list_item = len(path) > 1 and path[-1] == ""
    *parents, key = path[:-1] if is_list_item else path
    if len(path) > MAX_DEPTH:
        raise ValueError(f"{name[:80]!a} is nested more than {MAX_DEPTH} deep")
    if "" in path[1:-1]:
        # The openai package groups these by name and leaves the empty ones out, so the items cannot be told apart.
        raise ValueError(f"a form cannot hold a list of objects or of lists: send {field[:80]!a} as JSON text")

    conflict = ValueError(f"{name[:80]!a} is given twice, with different values")
    target = fields
    for parent in parents:
        target = target.setdefault(parent, {})
        if not isinstance(target, dict):
            raise conflict
    if is_list_item:
        if not isinstance(items := target.setdefault(key, []), list):
            raise conflict
        items.append(value)
    elif target.setdefault(key, value) != value:
        raise conflict
