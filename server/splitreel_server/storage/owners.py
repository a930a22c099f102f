"""Decides who owns a job, and who may see it."""

import hashlib
from dataclasses import dataclass

DEFAULT_OWNER = "default"  # owns the jobs that were made with no key, or before jobs had owners
KEY_OWNER_PREFIX = "key-"  # begins the id of a key that names no owner


@dataclass(frozen=True)
class Caller:
    """Identifies the sender of a request."""

    owner: str = DEFAULT_OWNER
    admin: bool = False

    @property
    def owners(self) -> list[str]:
        """Lists the owners whose jobs count as this caller's own."""
        return [self.owner, DEFAULT_OWNER] if self.owner.startswith(KEY_OWNER_PREFIX) else [self.owner]

    def may_see(self, owner: str) -> bool:
        return self.admin or owner in self.owners


def stored_idempotency_key(owner: str, header: str) -> str:
    """Each owner has separate keys. The default owner's keep the form that was stored before jobs had owners."""
    digest = hashlib.sha256(header.encode()).hexdigest()
    return digest if owner == DEFAULT_OWNER else f"{owner} {digest}"
