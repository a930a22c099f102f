"""Configures the log. To name a job in an entry, pass `extra={"job": job_id}`."""

import json
import logging
import sys
from datetime import UTC, datetime


class LogFormatter(logging.Formatter):
    """Writes each event as one line of JSON, or as plain text for a terminal."""

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.plain = plain

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        entry = {"level": record.levelname.lower(), "job": getattr(record, "job", None), "message": record.getMessage()}
        entry["exception"] = self.formatException(record.exc_info) if record.exc_info else None
        given = {key: value for key, value in entry.items() if value}
        if self.plain:
            return " ".join([f"{time.astimezone():%H:%M:%S}", *given.values()])
        return json.dumps({"time": time.isoformat(timespec="milliseconds"), "logger": record.name, **given})


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(plain=sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("splitreel", "splitreel_server"):
        logging.getLogger(name).setLevel(logging.INFO)


def configure_plain() -> None:
    """Logs bare messages, for a command that a person is watching."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("splitreel").setLevel(logging.INFO)
