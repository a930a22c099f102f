"""The manual's commands and code run as written, and its links lead somewhere."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from compare import read_mp4
from server import until

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BLOCKS = [
    (page.name, language, code)
    for page in sorted(PAGES)
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)
]
SERVE = [block for block in BLOCKS if block[2].startswith("make serve")]
SAYS = {  # of some commands, what their output must show
    "splitreel upcycle": r"parameters in total, [\d,]+ active.*needs training",
    "splitreel train": r"transformer needs about.*wrote ",
    "splitreel routing": r"2 +spatial( +-?[01]\.\d\d){7}",
    "splitreel doctor": r"ok +model .* diffusers",
    "timesteps[]": r'"timesteps":\[1000.0,757.0,522.0\]',
    "whsec_": r"^whsec_[A-Za-z0-9+/]{43}=$",
    "/v1/videos -H": r'"status":"(queued|in_progress)"',
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The README's `make serve`, with this interpreter's packages and a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"SPLITREEL_PORT": str(port), "SPLITREEL_DATA_DIR": str(tmp_path_factory.mktemp("data"))}
    ((_, _, command),) = SERVE
    command = command.replace("make", f"make --old-file .venv/installed BIN={BIN}", 1)
    environment = os.environ | settings | {"MAKEFLAGS": "", "ARGS": "", "HF_HUB_OFFLINE": "1"}

    def ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).is_success

    with subprocess.Popen(command, shell=True, cwd=ROOT, env=environment, start_new_session=True) as make:
        try:
            until(ready)
            yield f"127.0.0.1:{port}"
        finally:
            os.killpg(make.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("page", "language", "code"), [each for each in BLOCKS if each not in SERVE], ids=lambda part: part[:24].strip()
)
def test_a_block_runs(address, tmp_path, page, language, code):
    for name, target in {"tests": ROOT / "tests", "benchmarks": ROOT / "benchmarks", ".venv": BIN.parent}.items():
        (tmp_path / name).symlink_to(target)
    environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache"), "no_proxy": "*"}
    program = ["bash", "-e"] if language == "sh" else [sys.executable]
    command = [*program, "-c", code.replace("127.0.0.1:8000", address)]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    assert all(re.search(said, result.stdout, re.S) for part, said in SAYS.items() if part in code), result.stdout
    for name in re.findall(r"\w+\.mp4", code):
        assert read_mp4((tmp_path / name).read_bytes()).shape[1:] == (64, 64, 3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            anchor
        )
