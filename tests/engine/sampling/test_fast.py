"""What is lossy: only when asked for, and the same under any budget and after any resume."""

import pytest
import torch

from compare import error
from shapes import psnr
from splitreel import Engine, Observer, OptionError, VideoRequest
from splitreel.checkpoints.weights import WeightSource
from splitreel.execution import cuda_graphs, denoise
from splitreel.planning.planner import SHARES
from splitreel.sampling import presets, step_cache
from splitreel.sampling.state import ResumeState
from splitreel.sampling.step_cache import StepCache

SMALL = {"prompt": '{"a": "red circle"}', "width": 128, "height": 128, "num_frames": 17, "seed": 3, "preset": "fast"}


class Keep(Observer):
    def __init__(self):
        self.states = []

    def resumable(self, state):
        self.states.append(state)


def test_fast_skips_steps_of_the_trained_model_and_keeps_its_picture(checkpoint):
    engine, fields = Engine.load(checkpoint("dense"), device="cpu"), {"prompt": "a red circle moving left", "seed": 0}
    exact, fast = (engine.generate(VideoRequest(**fields, num_inference_steps=40, preset=p)) for p in (None, "Fast"))
    skipped = fast.stats["skipped"]
    assert len(skipped["steps"]) >= 10 and min(skipped["steps"]) > 8 and 40 not in skipped["steps"]
    assert psnr(fast.frames, exact.frames) > 30 and "skipped" not in exact.stats and fast.request.preset == "fast"


@pytest.mark.parametrize("fields", [{"num_inference_steps": 8}, {"num_inference_steps": 14, "sampler": "renoise"}])
def test_it_does_nothing_to_few_steps(checkpoint, monkeypatch, fields):
    monkeypatch.setattr(presets, "MIN_SPARSE_TOKENS", 0)
    engine, request = Engine.load(checkpoint("wan2.1")), VideoRequest(**SMALL | fields | {"num_frames": 1})
    video = engine.generate(request)
    assert torch.equal(video.latents, engine.generate(request.model_copy(update={"preset": "exact"})).latents)
    assert video.stats["skipped"] == {"steps": [], "sparse_attention_steps": [], "attention_density": 1}


def test_the_step_cache_by_hand():
    cache, full = StepCache({}), lambda value: torch.full((2,), value)
    cache.computed(full(1.0), full(9.0))
    assert cache.forecast(full(1.0)) is None
    cache.computed(full(2.0), full(11.0))  # the velocity moves twice as far as the latents
    velocity, good = cache.forecast(full(2.2))
    assert velocity.tolist() == pytest.approx([11.2] * 2) and good  # 2 · 0.2 / 11 is under 0.05
    assert not cache.forecast(full(2.4))[1]


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["a14b", "lingbot"])
def test_fast_gives_the_same_bits_streamed_and_resumed(checkpoint, device, monkeypatch, variant):
    monkeypatch.setattr(presets, "MIN_SPARSE_TOKENS", 0)
    monkeypatch.setattr(step_cache, "THRESHOLD", 0.3 if variant == "a14b" else 2)  # random models change fast
    request = VideoRequest(**SMALL, num_inference_steps=14, flow_shift=8, negative_prompt="")
    engine = Engine.load(checkpoint(variant), device=device)
    video = engine.generate(request, kept := Keep())
    skipped, sparse = video.stats["skipped"]["steps"], video.stats["skipped"]["sparse_attention_steps"]
    assert skipped and sorted(skipped + sparse) == list(range(4, 15))
    if variant == "a14b":  # the second transformer starts at the eighth step, and must compute two of its own
        assert min(skipped) < 8 and not {8, 9} & set(skipped)
    small = Engine.load(checkpoint(variant), device=device, memory_budget=engine.planner.smallest_budget(video.request))
    for state in (None, kept.states[skipped[0] - 1], kept.states[6]):
        again = small.generate(request, resume=state and ResumeState.from_bytes(state.to_bytes(), device))
        assert torch.equal(again.latents, video.latents) and again.stats["skipped"] == video.stats["skipped"]
    monkeypatch.setattr(denoise, "DENSITY", 1)
    assert error(engine.generate(request).latents, video.latents) > 1e-3


@pytest.mark.parametrize("variant", ["deep role-split", "lingbot"])
def test_fp8_streams_a_fraction_of_the_bytes_and_the_same_bits(checkpoint, tmp_path, monkeypatch, variant):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    request = VideoRequest(**SMALL | {"width": 32, "height": 32, "num_frames": 5}, num_inference_steps=3)
    options = {"model": checkpoint(variant), "device": "cpu", "dtype": "bfloat16"}
    plain, fp8 = Engine.load(**options), Engine.load(**options, quantize="FP8")
    video, sizes = (
        fp8.generate(request),
        [[unit.item_bytes for unit in e.planner.units if unit.every_step] for e in (fp8, plain)],
    )
    streamed = Engine.load(
        **options, quantize="fp8", memory_budget=fp8.planner.smallest_budget(video.request)
    ).generate(request)
    assert streamed.stats["cache"]["misses"] and torch.equal(streamed.latents, video.latents)
    assert video.stats["quantize"] == "fp8" and not torch.equal(video.latents, plain.generate(request).latents)
    assert sum(sizes[0]) / sum(sizes[1]) < 0.58 and fp8.checkpoint.fingerprint != plain.checkpoint.fingerprint
    for unit in (unit for unit in fp8.planner.units if unit.every_step and not unit.experts):
        model = fp8.networks.transformers[unit.component]
        held = [each for part in unit.parts for each in model.get_submodule(part).parameters()]
        assert sum(each.nbytes for each in held) == unit.item_bytes


@pytest.mark.gpu
def test_fp8_keeps_the_demos_picture(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8")
    request = VideoRequest(prompt="a blue square moving up", seed=0, num_inference_steps=10)
    exact, rounded = (Engine.load(device=device, quantize=name).generate(request).frames for name in (None, "fp8"))
    assert 25 < psnr(rounded, exact) < 60


def test_a_new_layout_quantises_no_expert_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    engine = Engine.load(device="cpu", quantize="fp8")
    engine.networks.cache.arrange(engine.planner.layout(SHARES // 4, 1))
    quantize, keys = WeightSource._quantize, []
    monkeypatch.setattr(
        WeightSource, "_quantize", lambda self, key, rows: keys.append(key) or quantize(self, key, rows)
    )
    engine.networks.cache.arrange(engine.planner.layout(SHARES // 2, 1))
    assert keys and not [key for key in keys if ".groups." in key]


def test_a_gpu_without_fp8_is_named(monkeypatch):
    for name, value in {"device_count": 1, "get_device_capability": (8, 0), "get_device_name": "A100"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(OptionError, match=r"needs bfloat16 and an Ada, Hopper or later GPU.*A100"):
        Engine.load(device="cuda", quantize="fp8")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("variant", ["demo", "a14b", "top-k", "lingbot"])
def test_a_replayed_step_gives_the_bits_and_the_routing_of_one_that_is_launched(checkpoint, monkeypatch, variant):
    engine, replays = Engine.load(checkpoint(variant)), []
    prompt = "a red circle" if variant == "demo" else SMALL["prompt"]
    request = VideoRequest(**SMALL | {"preset": "exact", "prompt": prompt}, num_inference_steps=12)
    record = cuda_graphs.GraphedStep._record
    monkeypatch.setattr(cuda_graphs.GraphedStep, "_record", lambda *args: replays.append(1) or record(*args))
    replayed = engine.generate(request)
    monkeypatch.setattr(denoise, "MOST_WORK", 0)
    launched = engine.generate(request)
    assert replays and torch.equal(replayed.latents, launched.latents)
    assert replayed.stats["expert_loads"] == launched.stats["expert_loads"]
