"""API keys, and the cookie that the web page holds in place of one."""

import hmac
import logging
import time
from pathlib import Path

from splitreel.errors import OptionError
from splitreel_server.settings import API_KEY

log = logging.getLogger(__name__)

COOKIE = "splitreel_session"
COOKIE_SECONDS = 7 * 24 * 3600


def _read_keys(path: Path) -> tuple[str, ...]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error
    keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, key in keys.items():
        if not API_KEY.fullmatch(key):
            raise OptionError(f"{path}, line {number}: a key must be printable ASCII with no spaces")
    if not keys:
        raise OptionError(f"{path} holds no key")
    return tuple(keys.values())


class Keys:
    def __init__(self, given: tuple[str, ...], file: Path | None) -> None:
        self._given, self._file = given, file and file.expanduser()
        self._from_file = _read_keys(self._file) if self._file else ()
        self._read_at = time.monotonic()

    def _current(self) -> tuple[str, ...]:
        if self._file and time.monotonic() - self._read_at > 1:
            self._read_at = time.monotonic()
            try:
                self._from_file = _read_keys(self._file)
            except OptionError as error:
                self._from_file = ()
                log.error("%s; none of its keys is accepted until that is mended", error)
        return self._given + self._from_file

    def key_in(self, authorization: str) -> str | None:
        scheme, _, offered = authorization.partition(" ")
        matches = (key for key in self._current() if hmac.compare_digest(key.encode(), offered.strip().encode()))
        return next(matches, None) if scheme.lower() == "bearer" else None

    def cookie_for(self, key: str) -> str:
        return _signed(key, str(int(time.time()) + COOKIE_SECONDS))

    def accepts_cookie(self, cookie: str) -> bool:
        """A cookie outlives a restart, and dies with the key that signed it."""
        expiry = cookie.partition(".")[0]
        genuine = any(hmac.compare_digest(_signed(key, expiry).encode(), cookie.encode()) for key in self._current())
        return genuine and time.time() < int(expiry)


def _signed(key: str, expiry: str) -> str:
    return f"{expiry}.{hmac.digest(key.encode(), f'{COOKIE} {expiry}'.encode(), 'sha256').hex()}"
