"""What real GPU machines do wrong, played by stand-ins for torch.cuda."""

import contextlib
import gc
import logging
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from splitreel import Engine, OptionError, VideoRequest
from splitreel.device import target
from splitreel.execution import cuda_graphs
from splitreel.layers.runtime import Runtime
from splitreel.offload import buffers, cache, transfers
from splitreel.planning.planner import SHARES
from splitreel_kernels import check

SMALL = VideoRequest(prompt="a red circle", width=32, height=32, num_frames=1, num_inference_steps=2, seed=3)
OLD_DRIVER = """
import torch

def start(*_):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update your driver")

torch.version.cuda, torch.cuda.device_count, torch.cuda._lazy_init = "13.0", lambda: {gpus}, start
"""


@pytest.mark.parametrize("gpus", [0, 1])  # torch counts through NVML, or through the driver if that fails
def test_a_driver_that_is_too_old_is_named_and_the_cpu_is_not_taken_instead(monkeypatch, tmp_path, gpus):
    for owner, name in ((torch.version, "cuda"), (torch.cuda, "device_count"), (torch.cuda, "_lazy_init")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    monkeypatch.setattr(target, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    exec(OLD_DRIVER.format(gpus=gpus), {})
    with pytest.raises(OptionError, match=r"too old \(found version 12040\).*CUDA 13.0.*driver 580 or later"):
        Engine.load()


@pytest.mark.long
def test_a_server_with_a_driver_that_is_too_old_exits(tmp_path):
    from server import Server

    (tmp_path / "sitecustomize.py").write_text(OLD_DRIVER.format(gpus=1))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    result = subprocess.run(Server(tmp_path).command(), env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "driver 580 or later" in result.stderr.splitlines()[-1]


@pytest.fixture
def host(monkeypatch):
    """Runs the CUDA transport on CPU tensors. `registered` is what the driver has pinned, up to `limit` bytes."""
    state = SimpleNamespace(registered={}, limit=2**40)

    def register(address, size, _flags):
        if sum(state.registered.values()) + size > state.limit:
            return 2  # cudaErrorMemoryAllocation
        state.registered[address] = size
        return 0

    cuda = mock.MagicMock(stream=lambda _: contextlib.nullcontext())
    cuda.cudart.return_value = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=state.registered.pop)
    cuda.current_stream().record_event().elapsed_time.return_value = 0
    allocators = {"empty": lambda size, dtype, pin_memory: torch.empty(size, dtype=dtype), "ones": mock.Mock()}
    monkeypatch.setattr(transfers, "torch", SimpleNamespace(**vars(torch) | allocators | {"cuda": cuda}))
    monkeypatch.setattr(buffers, "SLOT_ALIGNMENT", 2)  # a GPU's slots have no gaps between them
    monkeypatch.setattr(transfers, "BOUNCE_BYTES", 1024)
    monkeypatch.setattr(transfers, "HOST_SPARE_BYTES", 0)
    monkeypatch.setattr(cache, "CpuTransport", lambda: transfers.CudaTransport(torch.device("cpu")))
    return state


def streaming_engine(checkpoint):
    return Engine.load(checkpoint("deep role-split"), device="cpu", dtype="bfloat16")


def generate_with(engine, monkeypatch, share):
    """With this share of each layer's experts resident."""
    layout, plan = engine.planner.layout(int(share * SHARES), 2), engine.planner.plan(engine.card.resolve(SMALL))
    with monkeypatch.context() as patch:
        patch.setattr(engine.planner, "plan", lambda _: type(plan)(**vars(plan) | {"layout": layout}))
        return engine.generate(SMALL).latents, layout


def test_only_what_streams_is_pinned_also_after_the_layout_changes(checkpoint, host, monkeypatch):
    engine = streaming_engine(checkpoint)
    expected = engine.generate(SMALL).latents
    for share in (0.25, 0.75, 2):
        latents, layout = generate_with(engine, monkeypatch, share)
        streamed = sum(layout.streamed(unit) * unit.item_bytes for unit in layout.resident)
        assert torch.equal(latents, expected) and sum(host.registered.values()) == streamed
        assert bool(streamed) == (share < 1)


@pytest.mark.parametrize("limit", [0, 100_000])
def test_a_driver_that_refuses_to_pin_costs_one_log_line(checkpoint, host, monkeypatch, caplog, limit):
    engine, host.limit = streaming_engine(checkpoint), limit
    expected = engine.generate(SMALL).latents
    with caplog.at_level(logging.WARNING):
        assert torch.equal(generate_with(engine, monkeypatch, 0.25)[0], expected)
    assert ["refused to pin" in message for message in caplog.messages] == [True]


def test_no_garbage_is_collected_while_a_graph_is_captured(monkeypatch):
    capturing, collections = [], []

    @contextlib.contextmanager
    def capture(*_, **__):
        capturing.append(True)
        yield
        capturing.clear()

    def step(latents, *_):
        garbage = [[] for _ in range(10 * gc.get_threshold()[0])]
        return latents + len(garbage)

    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(cuda_graphs, "_recording_stream", mock.Mock())
    replayed = cuda_graphs.GraphedStep(step)
    gc.callbacks.append(lambda *_: collections.append(bool(capturing)))
    try:
        for _ in range(2):
            replayed(torch.zeros(1), torch.zeros(1), Runtime(), lambda: None)
    finally:
        gc.callbacks.pop()
    assert set(collections) == {False} and gc.isenabled()


def test_an_fp8_matmul_that_is_wrong_stops_the_start(monkeypatch):
    right = check.fp8_linear
    monkeypatch.setattr(check, "fp8_linear", lambda *args: right(*args).index_fill(0, torch.tensor(299), 0))
    with pytest.raises(OptionError, match=r"FP8 failed its check .*fp8_linear differs"):
        Engine.load(device="cpu", quantize="fp8")
