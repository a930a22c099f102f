import re
import subprocess
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch

from live_bytes import LiveBytes
from shapes import psnr
from splitreel import Engine, Observer, RequestError, VideoRequest
from splitreel.device import host_memory
from splitreel.device.target import Target
from splitreel.offload import buffers, transfers
from splitreel.options import EngineOptions
from synthetic import recipe, write_sparse, write_wan

SMALL = VideoRequest(prompt="a red circle", width=48, height=32, num_frames=5, num_inference_steps=4, seed=3)


@pytest.fixture
def copied(monkeypatch):
    """A CPU would use these float32 checkpoints in place. This makes it copy them into slots, as a GPU does."""
    monkeypatch.setattr(buffers.Weight, "usable_as_stored", False)


def budgets(engine, request, count):
    """From the smallest that holds the request to the smallest that keeps everything resident."""
    plan = engine.planner.plan(engine.card.resolve(request))
    return np.linspace(plan.smallest_budget, plan.peak_bytes / 0.9 + 2, count).astype(int).tolist()


class StopAt(Observer):
    def __init__(self, beats):
        self.left = beats

    def heartbeat(self):
        self.left -= 1
        if not self.left:
            raise InterruptedError


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wan2.1", "deep", "deep channel-split", "deep role-split", "deep top-k"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])  # a CPU uses the first in place, and copies the second
def test_every_budget_gives_the_same_bits_also_after_a_cancel(checkpoint, device, variant, precision):
    options = {"device": device, "dtype": precision}
    resident = Engine.load(checkpoint(variant), **options)
    expected, streamed = resident.generate(SMALL), []
    uses = resident.generate(SMALL).stats["cache"]["hits"]
    for index, budget in enumerate(budgets(resident, SMALL, 7 if precision == "bfloat16" else 3)):
        engine = Engine.load(checkpoint(variant), **options, memory_budget=budget)
        with pytest.raises(InterruptedError):
            engine.generate(SMALL.model_copy(update={"seed": 1}), StopAt(1 + 4 * index % 11))
        video = engine.generate(SMALL)
        assert torch.equal(video.latents, expected.latents) and np.array_equal(video.frames, expected.frames)
        assert video.stats["cache"]["hits"] + video.stats["cache"]["misses"] == uses
        streamed.append(video.stats["cache"]["bytes_streamed"])
    assert streamed[0] > streamed[-1] == 0 and (len(set(streamed)) > 2 or variant == "wan2.1")


def test_requests_that_need_other_layouts_share_an_engine(checkpoint, copied):
    resident, large = (
        Engine.load(checkpoint("deep top-k")),
        SMALL.model_copy(update={"width": 512, "height": 64, "num_frames": 33}),
    )
    engine = Engine.load(checkpoint("deep top-k"), memory_budget=budgets(resident, large, 50)[1])
    videos = [engine.generate(request) for request in (SMALL, large, SMALL, large)]
    assert [video.stats["cache"]["misses"] > 0 for video in videos] == [False, True] * 2
    for video in videos:
        assert torch.equal(video.latents, resident.generate(video.request).latents)


def test_streaming_works_inside_the_callers_inference_mode(checkpoint, copied):
    resident = Engine.load(checkpoint("top-k"))
    with torch.inference_mode():
        video = Engine.load(checkpoint("top-k"), memory_budget=budgets(resident, SMALL, 2)[0]).generate(SMALL)
    assert torch.equal(video.latents, resident.generate(SMALL).latents)


@pytest.mark.parametrize("copies", range(1, 14))
def test_ctrl_c_as_a_copy_starts_leaves_no_wrong_weights(checkpoint, copied, monkeypatch, copies):
    resident, start = Engine.load(checkpoint("wan2.1"), device="cpu"), transfers.CpuTransport.start
    engine = Engine.load(checkpoint("wan2.1"), device="cpu", memory_budget=budgets(resident, SMALL, 2)[0])
    countdown = StopAt(copies)
    monkeypatch.setattr(transfers.CpuTransport, "start", lambda *args: (start(*args), countdown.heartbeat())[0])
    with pytest.raises(InterruptedError):
        engine.generate(SMALL)
    assert torch.equal(engine.generate(SMALL).latents, resident.generate(SMALL).latents)


def test_a_copy_whose_wait_was_interrupted_is_waited_for_again(checkpoint, copied, monkeypatch):
    resident, waits = Engine.load(checkpoint("wan2.1"), device="cpu"), []
    engine = Engine.load(checkpoint("wan2.1"), device="cpu", memory_budget=budgets(resident, SMALL, 2)[0])

    def wait(_transport, ticket):
        waits.append(ticket)
        if len(waits) == 1:
            raise KeyboardInterrupt
        ticket.result()

    monkeypatch.setattr(transfers.CpuTransport, "wait", wait)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(SMALL)
    engine.networks.cache.wait_for_copies()  # after which the buffers may be freed
    assert waits.count(waits[0]) == 2


def test_closing_frees_the_weights_though_a_traceback_holds_the_modules(checkpoint):
    with pytest.raises(InterruptedError), Engine.load(checkpoint("top-k")) as engine:
        block = engine.networks.transformers["transformer"].blocks[0]
        weights = [weakref.ref(each.weight) for each in (block.attn1.to_out[0], block.ffn.groups["experts"].up)]
        engine.generate(SMALL, StopAt(3))
    assert [weight() for weight in weights] == [None, None]


@pytest.mark.usefixtures("copied")
def test_a_slow_transfer_gives_the_same_video_later_and_the_next_job_is_prefetched(checkpoint, monkeypatch):
    resident, copy, copied = Engine.load(checkpoint("top-k"), device="cpu"), transfers.CpuTransport._copy, []

    def slowly(self, copies):
        for transfer in copies:
            transfer.place.fill_(torch.nan)
        time.sleep(0.01)
        copy(self, copies)
        copied.append(copies[0].key)

    class Decoding(Observer):
        def progress(self, stage, done, total):
            if stage == "denoise" and done == total - 1:  # the last step is still to come
                copied.clear()

    monkeypatch.setattr(transfers.CpuTransport, "_copy", slowly)
    engine = Engine.load(checkpoint("top-k"), device="cpu", memory_budget=budgets(resident, SMALL, 2)[0])
    video = engine.generate(SMALL, Decoding())
    assert torch.equal(video.latents, resident.generate(SMALL).latents) and video.stats["cache"]["stalled_seconds"] > 0
    engine.networks.cache.wait_for_copies()
    assert [key for key in copied if ".attn1." in key][-1].startswith("blocks.0.")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_host_with_no_room_to_pin_streams_through_the_bounce_buffers(checkpoint, monkeypatch):
    monkeypatch.setattr(transfers, "host_available", lambda: 0)
    monkeypatch.setattr(transfers, "BOUNCE_BYTES", 1024)
    resident = Engine.load(checkpoint("deep role-split"))
    engine = Engine.load(checkpoint("deep role-split"), memory_budget=budgets(resident, SMALL, 4)[1])
    assert torch.equal(engine.generate(SMALL).latents, resident.generate(SMALL).latents)


@pytest.mark.gpu
def test_a_decode_that_would_not_fit_is_tiled_and_says_so(device):
    request = VideoRequest(
        prompt="a red circle moving left", width=256, height=256, num_frames=9, num_inference_steps=4
    )
    resident = Engine.load(device=device, dtype="float32")
    whole, chunks = resident.generate(request), []
    observer = type("Collect", (Observer,), {"frames": lambda _, frames: chunks.append(frames.copy())})()
    engine = Engine.load(device=device, dtype="float32", memory_budget=budgets(resident, request, 3)[1])
    tiled = engine.generate(whole.request, observer)
    assert (whole.stats["vae_tiles"], tiled.stats["vae_tiles"]) == (1, 2) and torch.equal(tiled.latents, whole.latents)
    assert psnr(tiled.frames, whole.frames) > 35 and np.array_equal(np.concatenate(chunks), tiled.frames)


def test_a_budget_that_is_too_small_is_refused_before_any_work(checkpoint):
    with pytest.raises(RequestError, match=r"budget of 1KiB cannot hold 81 frames of 64x64.*smallest that can is \d"):
        Engine(EngineOptions(memory_budget="1KiB"), VideoRequest(prompt="a"))
    engine, events = Engine.load(checkpoint("wan2.1"), memory_budget="40MiB"), []
    with pytest.raises(RequestError, match="cannot hold 81 frames of 832x480"):
        engine.generate(VideoRequest(prompt="a"), type("Log", (Observer,), {"progress": lambda *e: events.append(e)})())
    assert not events and len(engine.generate(SMALL).frames) == 5


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Two transformers, the second with 170 MB of experts in bfloat16."""
    folder = tmp_path_factory.mktemp("heavy")
    model = {"num_attention_heads": 2, "ffn_dim": 1024, "num_layers": 8, "text_dim": 32}
    write_wan(folder / "dense", model, {"base_dim": 4}, dtype=torch.bfloat16, boundary_ratio=0.875)
    return write_sparse(
        folder / "dense", folder / "sparse", recipe("role-split", 256, 208, [*range(8)]), "transformer_2"
    )


@pytest.mark.parametrize(("size", "frames", "budget"), [(128, 33, "140MiB"), (256, 5, "200MiB")])
def test_the_peak_is_as_planned_across_the_switch_of_transformers(heavy, size, frames, budget):
    request = VideoRequest(prompt="red " * 500, width=size, height=size, num_frames=frames, num_inference_steps=2)
    options = EngineOptions(model=heavy, devices="cpu", memory_budget=budget)
    with LiveBytes() as live:
        stats = Engine(options, request).generate(request).stats
    assert stats["cache"]["misses"] and stats["expert_loads"]
    assert 0.9 * stats["planned_peak_bytes"] < live.peak < 1.05 * stats["planned_peak_bytes"] < options.memory_budget


def test_it_runs_from_the_mapped_file_where_the_model_cannot_be_held(heavy):
    program = f"""
import resource, psutil
from splitreel import Engine, VideoRequest
request = VideoRequest(prompt="red", width=32, height=32, num_frames=1, num_inference_steps=2)
Engine.load(device="cpu").generate(request)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 160 * 2**20,) * 2)
print(Engine.load("{heavy}", device="cpu", memory_budget="100MiB").generate(request).frames.shape, flush=True)
Engine.load("{heavy}", device="cpu")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "(1, 32, 32, 3)\n" and "ran out of memory" in result.stderr, result.stderr[-2000:]


def test_memory_that_is_in_use_is_not_trimmed_over_and_over(monkeypatch):
    trims = []
    monkeypatch.setattr(host_memory.ctypes, "CDLL", lambda _: types.SimpleNamespace(malloc_trim=trims.append))
    with host_memory.private_peak(ceiling=1):
        time.sleep(100 * host_memory.SAMPLE_SECONDS)
    assert len(trims) == 1


def test_strips_change_pixels_so_a_device_that_is_short_of_memory_uses_them_only_when_asked(monkeypatch):
    request = VideoRequest(prompt="a red circle", width=256, height=256, num_frames=5, num_inference_steps=1)
    free = budgets(Engine.load(device="cpu"), request, 2)[0]
    monkeypatch.setattr(Target, "free_memory", lambda _: free)
    with pytest.raises(RequestError, match=r"whole frames of 256x256 cannot be decoded in .*--vae-strips") as refusal:
        Engine.load(device="cpu").generate(request)
    assert Engine.load(device="cpu", vae_strips=True).generate(request).stats["vae_tiles"] > 1
    free = EngineOptions(memory_budget=re.search(r"and need (\S+):", str(refusal.value))[1]).memory_budget
    assert Engine.load(device="cpu").generate(request).stats["vae_tiles"] == 1
