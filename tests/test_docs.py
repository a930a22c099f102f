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
PATTERNS = ("*.md", "docs/*.md", "engine/splitreel/demo/*.md", "tests/fixtures/**/*.md")
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
BLOCKS = [
    (page.name, language, code)
    for page in sorted(PAGES)
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)
]
SERVE = [block for block in BLOCKS if block[2].startswith("make serve")]
# The output of a block that contains one of these keys must match its pattern.
EXPECTED_OUTPUT = {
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
    """Runs the README's `make serve` with this interpreter's packages, on a free port."""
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
    for command_part, pattern in EXPECTED_OUTPUT.items():
        if command_part in code:
            assert re.search(pattern, result.stdout, re.S), result.stdout
    for name in re.findall(r"\w+\.mp4", code):
        assert read_mp4((tmp_path / name).read_bytes()).shape[1:] == (64, 64, 3)


def page_id(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    """Returns the anchor that GitHub makes for each of the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), link
        if anchor:
            assert anchor in anchors(path), link


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_source_path_in_the_text_exists(page):
    folders = "engine/splitreel|server/splitreel_server|kernels/splitreel_kernels|tests|benchmarks"
    paths = re.findall(rf"[` ]((?:{folders})/[\w./-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
