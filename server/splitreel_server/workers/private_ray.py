"""Starts Ray on this machine so that it makes no contact with any other.

Ray has no public option for that, so this file replaces the private method `Node.start_api_server`. It is the only
place that uses Ray's private API, and pyproject.toml bounds Ray's version for it.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def private_cluster() -> Iterator[None]:
    """Makes a cluster that starts in this block listen on loopback and need a token. Enter it before importing Ray."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this selects loopback on Linux too.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_AUTH_MODE"], os.environ["RAY_AUTH_TOKEN"] = "token", secrets.token_hex(32)
    # With the dashboard and usage reporting off, Ray still starts the dashboard's process, which asks the cloud
    # metadata addresses where it is running.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield
