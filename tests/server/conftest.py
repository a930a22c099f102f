import pytest

from server import Server


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A server with the default settings, shared by a module's tests."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server
