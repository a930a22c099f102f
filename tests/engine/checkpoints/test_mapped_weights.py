"""Weights stay in the checkpoint's files while the engine runs."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from splitreel import CheckpointError, Engine, Observer, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel.planning.planner import Planner
from synthetic import WAN_1_3B, write_configuration

SMALL = VideoRequest(prompt="a red circle", width=32, height=32, num_frames=1, num_inference_steps=3, seed=3)
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def in_a_file(tensor):
    """Whether Linux says that the tensor's memory belongs to a checkpoint's file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(".safetensors")
    raise AssertionError("the tensor is nowhere")


@pytest.mark.parametrize(("dtype", "mapped"), [("float32", True), ("bfloat16", False)])
def test_weights_that_are_used_as_stored_are_not_copied(checkpoint, dtype, mapped):
    networks = Engine.load(checkpoint("top-k"), device="cpu", dtype=dtype).networks
    blocks = [*networks.transformers["transformer"].blocks, *networks.text.model.encoder.block]
    small = ("router", "scale_shift_table")
    matrices = [
        p for block in blocks for k, p in block.named_parameters() if p.dim() > 1 and not any(s in k for s in small)
    ]
    assert set(map(in_a_file, matrices)) == {mapped}


@pytest.mark.parametrize(("device", "kept"), [("cpu", False), ("cuda", True)])
def test_a_cpu_streams_the_published_text_encoder_however_much_memory_it_has(tmp_path, device, kept):
    model = Checkpoint.open(EngineOptions(model=write_configuration(tmp_path, [WAN_1_3B], {})))
    request = model.card.resolve(VideoRequest(prompt="any", width=128, height=128, num_frames=5))
    plan = Planner(model, device, "bfloat16", 2**40).plan(request)
    streamed = {unit.component for unit in plan.layout.resident if plan.layout.streamed(unit)}
    assert streamed == (set() if kept else {"text_encoder"}) and (plan.peak_bytes < 4.5 * 2**30) != kept


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("wan2.1"), tmp_path / "model")


def overwrite(path, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(4096))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keep_time", [False, True])
@pytest.mark.parametrize("name", [WEIGHTS, "text_encoder/model.safetensors"])
def test_a_file_that_is_overwritten_is_noticed_before_the_next_job(model, name, keep_time):
    engine = Engine.load(model)
    engine.generate(SMALL)
    overwrite(model / name, keep_time)
    with pytest.raises(CheckpointError, match=f"{name} has changed since the model was loaded"):
        engine.generate(SMALL)


def test_a_file_that_is_overwritten_during_a_job_spoils_no_saved_state(model):
    class Overwriting(Observer):
        def resumable(self, state):
            saved.append(state.done)
            overwrite(model / WEIGHTS)

    saved = []
    with pytest.raises(CheckpointError, match="has changed"):
        Engine.load(model).generate(SMALL, Overwriting())
    assert saved == [1]


def test_a_file_that_is_replaced_or_deleted_changes_nothing(model):
    engine = Engine.load(model)
    expected = engine.generate(SMALL).latents
    overwrite(other := shutil.copy(model / WEIGHTS, model / "other"))
    other.replace(model / WEIGHTS)
    shutil.rmtree(model / "text_encoder")
    assert torch.equal(engine.generate(SMALL).latents, expected)
