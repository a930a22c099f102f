"""Issues the cookies that the web page holds in place of a key.

A cookie is a random token. It counts only while the database has its digest, so signing out ends it for good.
"""

import hashlib
import secrets
import time

import sqlalchemy as sa

from splitreel_server.api.keys import key_digest
from splitreel_server.storage.storage import Storage

COOKIE_SECONDS = 7 * 24 * 3600
SESSIONS = sa.table("sessions", sa.column("token_digest"), sa.column("key_digest"), sa.column("expires_at"))


class Sessions:
    """Opens, looks up and ends the sessions that the database holds."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._database = storage, storage.database
        with self._database.required_to_start():
            installation = self._database.reader.scalar(sa.text("SELECT id FROM installation"))
        # A browser shares its cookies between all the ports of a host, so each data folder has its own name for one.
        self.cookie_name = f"splitreel_session_{hashlib.sha256(ascii(installation).encode()).hexdigest()[:12]}"

    async def open(self, digest_of_key: str) -> str:
        """Gives the token for a new cookie."""
        token, now = secrets.token_urlsafe(32), time.time()
        row = {"token_digest": key_digest(token), "key_digest": digest_of_key, "expires_at": now + COOKIE_SECONDS}
        expired = SESSIONS.delete().where(SESSIONS.c.expires_at <= now)
        await self._storage.write_even_if_full(self._database.write, expired, SESSIONS.insert().values(row))
        return token

    def digest_of_key(self, token: str) -> str | None:
        """Identifies the key that the cookie was given for, unless the session has ended."""
        valid = SESSIONS.c.token_digest == key_digest(token), SESSIONS.c.expires_at > time.time()
        return self._database.reader.scalar(sa.select(SESSIONS.c.key_digest).where(*valid))

    async def close(self, token: str) -> None:
        ended = SESSIONS.delete().where(SESSIONS.c.token_digest == key_digest(token))
        await self._storage.write_even_if_full(self._database.write, ended)
