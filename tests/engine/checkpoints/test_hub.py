"""Downloads from a mock hub on loopback, with the faults of a real network."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from hub import serve_hub
from splitreel import CheckpointError
from splitreel.checkpoints import progress
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.hub import download
from splitreel.checkpoints.locate import DEMO
from splitreel.errors import HubUnreachable
from splitreel.options import EngineOptions
from synthetic import edit_json

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
UNUSED = (
    "README.md",
    "pipeline.py",
    "assets/prompts.json",
    "tokenizer/spiece.model",
    "transformer/diffusion_pytorch_model.bin",
    "transformer/diffusion_pytorch_model.fp16.safetensors",
    "transformer/diffusion_pytorch_model-00001-of-00002.safetensors",
    "transformer_2/diffusion_pytorch_model.safetensors",
    "refiner/model.safetensors",
)


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "source")
    for name in UNUSED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"{name} is not to be fetched")
    return folder


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    """This process, and any that it starts, use the mock hub and an empty cache."""
    with serve_hub(source, tmp_path / "home") as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        hub.cache = tmp_path / "home/hub"
        monkeypatch.setattr(constants, "ENDPOINT", hub.environment["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0.001)
        yield hub


def open_model(hub, **options):
    return Checkpoint.open(EngineOptions(model=hub.model, **options))


def downloaded(hub):
    checkpoint = open_model(hub)
    checkpoint.download_weights()
    return checkpoint


def is_complete(checkpoint):
    files = [path for component in checkpoint.components for path in checkpoint.weight_files(component)]
    return all(path.read_bytes() == (DEMO / checkpoint.location.name_of(path)).read_bytes() for path in files)


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


def refusing(status, error_code="", times=None, only=lambda request: True):
    refused = []

    def intercept(request):
        if not only(request) or len(refused) == times:
            return False
        refused.append(request.path)
        request.refuse(status, error_code)
        return True

    intercept.refused = refused
    return intercept


def gets_weights(request):
    return request.command == "GET" and request.file_name == WEIGHTS


def stall_once(hub):
    """The first request for the weights gets a part of them, and then silence until the client hangs up."""
    stalled = threading.Event()

    def intercept(request):
        if stalled.is_set() or not gets_weights(request):
            return False
        request.send_file(at_most=1000)
        stalled.set()
        request.rfile.read(1)
        return True

    hub.intercept = intercept
    return stalled


def test_only_what_is_used_is_fetched_once_and_then_the_hub_is_not_needed(hub, source, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "splitreel")
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0)
    checkpoint = open_model(hub)
    fingerprint = checkpoint.fingerprint
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: checkpoint.download_weights(), range(3)))
    stored = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    assert sorted(hub.fetched) == sorted(stored - set(UNUSED)) and is_complete(checkpoint)
    megabytes = sum(path.stat().st_size for path in DEMO.rglob("*.safetensors")) / 1e6
    assert f"downloading maker/model: {megabytes:.1f} MB of {megabytes:.1f} MB, at" in caplog.text

    hub.intercept = refusing(503)
    assert downloaded(hub).fingerprint == fingerprint and "using the cached commit" in caplog.text
    hub.intercept.refused.clear()
    Checkpoint.open(checkpoint.pinned(EngineOptions(model=hub.model))).download_weights()
    assert not hub.intercept.refused

    copy = shutil.copytree(
        hub.cache, hub.cache.with_name("copy"), symlinks=True, ignore=shutil.ignore_patterns("trees")
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(copy))
    without_listing = downloaded(hub)
    assert without_listing.fingerprint == fingerprint and is_complete(without_listing)


@pytest.mark.long
def test_a_commit_is_the_same_model_unless_it_changes_what_is_read(hub, source, tmp_path, monkeypatch):
    first = downloaded(hub)
    commit = first.location.commit
    with_fp8 = hashlib.sha256(repr([commit, "fp8"]).encode()).hexdigest()[:40]  # as Splitreel 0.1.0 stored it
    source = shutil.copytree(source, tmp_path / "second")  # the hub serves each commit from its own folder
    (source / "README.md").write_text("A better description.")
    edit_json(source / "model_index.json", _diffusers_version="0.45.0")
    hub.commit(source)
    second = open_model(hub)
    assert second.location.commit != commit and second.fingerprint == first.fingerprint
    assert second.same_model(commit) and not second.same_model(with_fp8) and not second.same_model("0" * 40)
    rounded = open_model(hub, quantize="fp8")
    assert rounded.same_model(with_fp8) and not rounded.same_model(commit)

    hub.intercept = refusing(503)  # the new commit's weights are the old one's, so it is complete without the hub
    assert is_complete(downloaded(hub))
    with pytest.raises(HubUnreachable):
        second.same_model(hub.commit(source))
    hub.intercept = lambda request: False

    source = shutil.copytree(source, tmp_path / "third")
    (source / WEIGHTS).write_bytes((source / WEIGHTS).read_bytes()[:-4] + b"\1\2\3\4")
    hub.commit(source)
    third = open_model(hub)
    assert not third.same_model(first.fingerprint) and not third.same_model(commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another cache"))
    assert open_model(hub, revision=second.location.commit).same_model(commit)


@pytest.mark.long
def test_errors_of_the_network_are_retried_but_not_for_ever(hub, monkeypatch):
    hub.intercept = refusing(503)
    with pytest.raises(HubUnreachable, match=r"maker/model could not be fetched from the hub: .*503"):
        open_model(hub)
    hub.intercept = refusing(502, times=2)
    checkpoint = open_model(hub)

    hub.intercept = refusing(500, only=gets_weights)
    with monkeypatch.context() as patch, pytest.raises(HubUnreachable, match="500"):
        patch.setattr("splitreel.checkpoints.hub.snapshot.DOWNLOAD_TRIES", 2)
        checkpoint.download_weights()
    assert len(hub.intercept.refused) == 2
    hub.intercept = refusing(500, times=1, only=gets_weights)
    checkpoint.download_weights()
    assert is_complete(checkpoint) and not partial_files(hub)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "maker/mistyped"}, "no such repository"),
        ({"model": "maker/model", "revision": "v9"}, "maker/model at v9 .* no such branch"),
        ({"model": "maker/model"}, "is gated.*HF_TOKEN"),
    ],
)
def test_a_refusal_by_the_hub_is_named_and_not_retried(hub, caplog, options, message):
    hub.intercept = refusing(403, "GatedRepo", only=lambda request: request.file_name is not None)
    with pytest.raises(CheckpointError, match=message) as refusal:
        Checkpoint.open(EngineOptions(**options))
    assert not isinstance(refusal.value, HubUnreachable) and "trying again" not in caplog.text


def test_a_download_that_cannot_fit_is_refused_before_it_starts(hub, monkeypatch):
    checkpoint = open_model(hub)
    needed = sum(path.stat().st_size for path in DEMO.rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 10**5))
    sizes = f"needs {needed / 1e6:.1f} MB more in .*, which has {needed / 1e6 - 0.1:.1f} MB free.*HF_HOME"
    with pytest.raises(CheckpointError, match=sizes):
        checkpoint.download_weights()
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "a file/hub"))
    with pytest.raises(CheckpointError, match=r"cannot write to .*a file/hub, which may be full or read-only"):
        open_model(hub)


@pytest.mark.long
def test_a_download_that_stalls_is_started_again(hub, monkeypatch, caplog):
    checkpoint, stalled = open_model(hub), stall_once(hub)
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3600")  # as with Xet, the client itself never notices
    monkeypatch.setattr(download, "FIRST_STALL_SECONDS", 3)
    checkpoint.download_weights()
    assert stalled.is_set() and "nothing arrived for 3 s; trying again" in caplog.text
    assert is_complete(checkpoint) and not partial_files(hub)


@pytest.mark.long
def test_a_killed_download_leaves_no_partial_file_and_the_command_finishes_it(hub):
    program = "import sys; from splitreel_server.cli import main; sys.modules['torch'] = None; main()"
    command = [sys.executable, "-c", program, "download", "--model", hub.model]
    stalled = stall_once(hub)
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "3600"}) as process:
        try:
            assert stalled.wait(120) and partial_files(hub)
        finally:
            process.kill()
    deadline = time.monotonic() + 60
    while partial_files(hub):
        assert time.monotonic() < deadline
        time.sleep(0.05)

    (hub.cache / "models--maker--model/blobs/abc.0123abcd.incomplete").write_text("left by a power cut")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"^transformer +{(DEMO / WEIGHTS).stat().st_size / 1e6:.1f} MB$", done.stdout, re.MULTILINE)
    assert not partial_files(hub) and is_complete(open_model(hub))


@pytest.mark.parametrize(
    ("model", "steps", "warned"),
    [("Robbyant/lingbot-video-moe-dmd-30b-a3b", 8, False), ("somebody/lingbot-video-tuned", 40, True)],
)
def test_lingbots_distilled_model_is_known_by_its_hub_id(hub, checkpoint, caplog, model, steps, warned):
    hub.commit(checkpoint("lingbot"), model)
    assert Checkpoint.open(EngineOptions(model=model)).card.defaults.num_inference_steps == steps
    assert ("is taken for LingBot-Video's base model" in caplog.text) == warned
