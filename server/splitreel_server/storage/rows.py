"""Converts between records and database rows, and notices a row that has been damaged."""

import json
import unicodedata
import zlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from splitreel_server.storage.record import JobRecord

COLUMNS = (*JobRecord.model_fields, "checksum", "search_text")
JSON_COLUMNS = ("request", "metadata", "error", "stats", "file_checksums")
# These never change once a job is accepted. Stored checksums depend on this list, so a change needs a migration.
CHECKED_COLUMNS = ("owner", "model", "demo_variant", "request", "sent_prompt", "user", "metadata")
# A job is lost if one of these is damaged. Any other column takes its default value.
ESSENTIAL_COLUMNS = {*CHECKED_COLUMNS, "fingerprint", "checksum", "finished_at", "error"}


def searchable(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def row_checksum(row: Mapping[str, Any]) -> str:
    """Returns a CRC of the accepted job, then a spare copy of its owner, who must be able to delete a damaged job."""
    values = [row[name] for name in CHECKED_COLUMNS]
    if row["demo_variant"] is None:  # A demo job runs on the installed demo, whatever its fingerprint is.
        values.append(row["fingerprint"])
    return f"{zlib.crc32(ascii(values).encode()):08x} {row['owner']}"


def to_columns(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: json.dumps(value) if name in JSON_COLUMNS and value is not None else value
        for name, value in values.items()
    }


def to_row(record: JobRecord) -> dict[str, Any]:
    row = to_columns(record.model_dump(mode="json"))
    return row | {"checksum": row_checksum(row), "search_text": searchable(record.prompt)}


def from_row(row: Mapping[str, Any]) -> tuple[JobRecord, set[str]]:
    """Gives the record, and the names of the columns that are damaged."""
    values, damaged = dict(row), set()
    if row["checksum"] != row_checksum(row):
        repaired = values | {"owner": str(row["checksum"]).partition(" ")[2]}
        if row["checksum"] == row_checksum(repaired):
            values = repaired
        damaged.add("checksum")
    for name in JSON_COLUMNS:
        try:
            values[name] = None if values[name] is None else json.loads(values[name])
        except (ValueError, TypeError, RecursionError):
            damaged.add(name)
    try:
        record = _validate(values, damaged)
    except ValidationError as error:
        damaged |= {str(problem["loc"][0]) for problem in error.errors()}
        record = _validate(values, damaged)
    return (record.as_damaged() if damaged & ESSENTIAL_COLUMNS else record), damaged


def _validate(values: Mapping[str, Any], left_out: set[str]) -> JobRecord:
    required = {"model": "", "fingerprint": "", "request": None}
    return JobRecord.model_validate(required | {name: values[name] for name in values.keys() - left_out})
