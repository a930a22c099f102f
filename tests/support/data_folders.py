"""Data folders and environments for the tests of the server."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

from synthetic import FIXTURES

OLD_FOLDER = FIXTURES / "data-0.1.0"


def copy_old_folder(server):
    """Gives the server the data that release 0.1.0 wrote."""
    shutil.copytree(OLD_FOLDER, server.data)
    return server


def sql(data, statement, *parameters):
    with contextlib.closing(sqlite3.connect(data / "jobs.sqlite3", isolation_level=None, timeout=30)) as database:
        return database.execute(statement, parameters).fetchall()


def contents(data):
    """Every file that a server stores, apart from its lock."""
    return {path: path.read_bytes() for path in data.rglob("*") if path.is_file() and path.name != "lock"}


def refusal(server, *more):
    """The last line of a start that must be refused."""
    environment = os.environ | server.environment
    result = subprocess.run(server.command(*more), capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()[-1]


def importing_from(folder):
    """An environment in which Python looks in this folder first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


FAULTS = importing_from(Path(__file__).with_name("faults"))
