"""Reads the API keys, and finds the caller that each stands for."""

import errno
import hashlib
import json
import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from splitreel.errors import OptionError
from splitreel.schema import Frozen, unique_keys
from splitreel_server import metrics
from splitreel_server.settings import API_KEY
from splitreel_server.storage.owners import KEY_OWNER_PREFIX, Caller

log = logging.getLogger(__name__)

COMMENT = re.compile(r"(?:^|\s)#")  # A key may contain #, so a comment begins a line or follows a space.
QUOTA_FIELDS = ("weight", "max_queued", "daily_seconds")


class KeyFields(Frozen):
    """Holds the fields that may follow a key on its line. Each description completes an error message."""

    owner: Annotated[str, Field(pattern=r"^[\w.@+:/-]{1,128}$")] | None = Field(
        default=None, description="up to 128 letters, digits and . _ - + @ : /"
    )
    admin: bool = Field(default=False, description="true or false")
    weight: float | None = Field(default=None, gt=0, description="a number above 0")
    max_queued: int | None = Field(default=None, ge=0, description="a whole number")
    daily_seconds: float | None = Field(default=None, ge=0, description="a number of seconds")

    def caller(self, digest: str) -> Caller:
        return Caller(self.owner or KEY_OWNER_PREFIX + digest[:16], self.admin)


def key_digest(key: str) -> str:
    """Hashes a key. Keys are looked up by their hash, so the time that a lookup takes says nothing about them."""
    return hashlib.sha256(key.encode()).hexdigest()


def bearer_digest(authorization: str) -> str | None:
    scheme, _, key = authorization.partition(" ")
    return key_digest(key.strip()) if scheme.lower() == "bearer" else None


def _parse_line(key: str, *words: str) -> KeyFields:
    """Reads the words of one line. No error repeats any of them, since any word may be a key."""
    known = KeyFields.model_fields
    if not API_KEY.fullmatch(key):
        raise ValueError("a key must be printable ASCII")
    parts = [word.partition("=") for word in (key, *words)]
    (first, equals, _), *fields = [(name.lower(), equals, value) for name, equals, value in parts]
    if first in known and equals:
        raise ValueError("the key must come before its fields")
    if not all(name in known and equals for name, equals, _ in fields):
        raise ValueError(f"after the key, only NAME=VALUE ({', '.join(known)}) and a comment after ' #' may follow")
    try:
        return KeyFields.model_validate(unique_keys([(name, value) for name, _, value in fields]))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise ValueError(f"{name} must be {known[name].description}") from None


def parse_key_file(data: bytes) -> tuple[dict[int, tuple[str, KeyFields]], dict[int, str]]:
    """Gives the key and fields of each good line, and the problem of each bad one, by line number."""
    text = data.decode(json.detect_encoding(data), errors="replace")  # UTF-8, or UTF-16 as PowerShell writes it
    good: dict[int, tuple[str, KeyFields]] = {}
    bad: dict[int, str] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if words := COMMENT.split(line.removeprefix("\ufeff"), maxsplit=1)[0].split():
            try:
                good[number] = words[0], _parse_line(*words)
            except ValueError as error:
                bad[number] = str(error)
    meanings = defaultdict(set)
    for key, fields in good.values():
        meanings[key].add(fields)
    for number, (key, _) in list(good.items()):
        if len(meanings[key]) > 1:
            del good[number]
            bad[number] = "another line gives the same key with other fields"
    return good, bad


class ApiKeys:
    """Holds the keys that are accepted now, from --api-key and from the key file."""

    def __init__(self, given: tuple[str, ...], file: Path | None) -> None:
        self._given = {digest: KeyFields().caller(digest) for digest in map(key_digest, given)}
        for number, caller in enumerate(self._given.values(), 1):
            log.info("--api-key %d: owner %s", number, caller.owner)
        self.callers = self._given  # by the digest of each key that is accepted now
        self._file = file and file.expanduser()
        self._content: bytes | None = None  # None while the file cannot be read
        if self._file is not None:
            try:
                self._load(self._file.read_bytes())
            except OSError as error:
                raise OptionError(f"cannot read {self._file}: {error.strerror}") from error
            if not self.callers:
                raise OptionError(f"{self._file} holds no key that can be used")

    async def reload(self) -> None:
        """Applies an edit of the key file."""
        if self._file is None:
            return
        try:
            content = self._file.read_bytes()
        except OSError as error:
            # Running out of file descriptors says nothing about the file.
            if self._content is not None and error.errno not in (errno.EMFILE, errno.ENFILE):
                self._content, self.callers = None, self._given
                log.error("cannot read %s (%s), so none of its keys is accepted", self._file, error.strerror)
            return
        if content != self._content:
            self._load(content)

    def _load(self, content: bytes) -> None:
        good, bad = parse_key_file(content)
        callers = dict(self._given)
        for number, (key, fields) in good.items():
            digest = key_digest(key)
            callers[digest] = caller = fields.caller(digest)
            role = ", an administrator" if caller.admin else ""
            log.info("%s, line %d: owner %s%s", self._file, number, caller.owner, role)
            if quotas := [name for name in QUOTA_FIELDS if name in fields.model_fields_set]:
                log.warning("%s, line %d: this release does not enforce %s", self._file, number, ", ".join(quotas))
        for number, problem in sorted(bad.items()):
            log.error("%s, line %d is disabled: %s", self._file, number, problem)
        metrics.bad_key_lines.set(len(bad))
        self._content, self.callers = content, callers
