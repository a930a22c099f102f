import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import splitreel_kernels.triton
from compare import error
from shapes import describe
from splitreel import Engine, GenerationError, Observer, OptionError, RequestError, SplitreelError, VideoRequest
from splitreel.sampling import state
from splitreel.sampling.state import ResumeState
from splitreel_kernels.reference import TORCH

SMALL = VideoRequest(prompt="a red circle", width=32, height=48, num_frames=9, num_inference_steps=5, seed=3)


class Recorder(Observer):
    def __init__(self):
        self.events, self.states, self.chunks = [], [], []

    def progress(self, *event):
        self.events.append(event)

    def resumable(self, state):
        self.states.append(state)

    def frames(self, frames):
        self.chunks.append(frames.copy())


@pytest.fixture(scope="module")
def demo():
    return Engine.load(device="cpu")


@pytest.mark.parametrize("prompt", ["a red circle moving left", "a yellow square moving down"])
def test_the_demo_draws_what_it_is_asked(demo, prompt):
    video = demo.generate(VideoRequest(prompt=prompt, seed=0))
    assert (video.frames.shape, video.frames.dtype) == ((81, 64, 64, 3), np.uint8)
    assert (video.latents.shape, video.latents.dtype) == ((1, 16, 21, 8, 8), torch.float32)
    assert describe(video.frames) == prompt
    assert set(json.loads(json.dumps(video.stats))["seconds"]) == {"text", "denoise", "decode"}


def test_an_observer_sees_each_step_and_frames_as_they_are_decoded(demo):
    video = demo.generate(SMALL, recorder := Recorder())
    totals = {"text": 2, "denoise": 5, "decode": 3}
    assert recorder.events == [(stage, done, total) for stage, total in totals.items() for done in range(total + 1)]
    assert [len(chunk) for chunk in recorder.chunks] == [1, 4, 4]
    assert np.array_equal(np.concatenate(recorder.chunks), video.frames)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["a14b", "top-k"])
def test_resuming_after_any_step_gives_the_same_bits(checkpoint, device, variant):
    engine = Engine.load(checkpoint(variant), device=device)
    whole = engine.generate(SMALL, recorder := Recorder())
    assert [each.done for each in recorder.states] == [1, 2, 3, 4, 5]
    for each in recorder.states:
        resumed = engine.generate(SMALL, resume=ResumeState.from_bytes(each.to_bytes(), engine.target.device))
        assert torch.equal(resumed.latents, whole.latents) and np.array_equal(resumed.frames, whole.frames)
        assert resumed.stats["expert_loads"] == whole.stats["expert_loads"]


def test_state_that_is_damaged_or_from_another_version_is_not_used(demo, monkeypatch):
    demo.generate(SMALL, recorder := Recorder())
    data = recorder.states[1].to_bytes()
    assert ResumeState.from_bytes(data[:-1], "cpu") is None
    monkeypatch.setattr(state, "VERSION", "a later one")
    assert ResumeState.from_bytes(data, "cpu") is None


@pytest.mark.parametrize("beats", [2, 25])  # in the transformer, and in the VAE's second frame
def test_a_job_that_is_stopped_leaves_nothing_for_the_next(checkpoint, beats):
    class Stop(Observer):
        def heartbeat(self, left=iter(range(beats))):  # noqa: B008
            next(left)

    engine = Engine.load(checkpoint("wan2.1"), device="cpu")
    with pytest.raises((StopIteration, RuntimeError)):
        engine.generate(SMALL.model_copy(update={"seed": 9, "negative_prompt": "blue"}), Stop())
    assert np.array_equal(
        engine.generate(SMALL).frames, Engine.load(checkpoint("wan2.1"), device="cpu").generate(SMALL).frames
    )


@pytest.mark.parametrize(("network", "message"), [("transformer", "latents hold NaN"), ("vae", "VAE gave NaN")])
def test_nan_fails_the_video_and_says_so(checkpoint, network, message):
    engine = Engine.load(checkpoint("top-k"))
    networks = engine.networks
    (networks.vae.post_quant_conv if network == "vae" else networks.transformers["transformer"].patch_embedding).bias[
        0
    ] = torch.nan
    with pytest.raises(GenerationError, match=message) as caught:
        engine.generate(SMALL)
    assert caught.value.code == "nan"


def test_running_out_of_memory_fails_the_video_and_says_where(demo):
    class Greedy(Observer):
        def frames(self, frames):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(GenerationError, match="out of memory in the decode stage") as caught:
        demo.generate(SMALL, Greedy())
    assert caught.value.code == "out_of_memory"


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_a_long_prompt_is_refused_with_both_lengths(demo, field):
    with pytest.raises(RequestError, match=f"^{field} is 600 tokens long and the text encoder reads 512"):
        demo.generate(SMALL.model_copy(update={field: "red " * 599}))


def test_a_prompt_that_cleans_to_nothing_is_refused(demo):
    with pytest.raises(RequestError, match="blank"):
        demo.generate(VideoRequest(prompt="&nbsp;"))


def test_a_closed_engine_says_so():
    with Engine.load() as engine:
        pass
    with pytest.raises(SplitreelError, match="closed"):
        engine.generate(SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:63"}, "no device cuda:63"),
        ({"device": "tpu"}, "'tpu' is not auto, cpu or cuda:N"),
        ({"devices": "cpu,cuda:0"}, "of one kind"),
        ({"dtype": "int8"}, "dtype: Input should be"),
        ({"kernel": "torch"}, "kernel: unknown field"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        Engine.load(**options)


def test_the_demo_is_sparse_and_names_the_words_that_it_does_not_know(demo):
    assert {load["group"] for load in demo.generate(SMALL).stats["expert_loads"]} == {"spatial", "temporal"}
    with pytest.raises(RequestError, match=r"'fox'.*knows only these words.*red, green.*triangle.*down"):
        demo.generate(VideoRequest(prompt="a red fox"))


@pytest.mark.gpu
def test_triton_gives_the_video_that_torch_gives(checkpoint, device):
    request = SMALL.model_copy(update={"num_inference_steps": 2, "num_frames": 5, "width": 16})
    fused, reference = (
        Engine.load(checkpoint("channel-split"), device=device, dtype="float32", kernels=name).generate(request)
        for name in ("triton", "torch")
    )
    assert error(fused.latents, reference.latents) < 1e-4
    assert np.abs(fused.frames.astype(int) - reference.frames).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["norm_modulate", "gate_residual", "rms_norm_rope", "add_experts"])
def test_a_kernel_that_is_wrong_in_one_token_stops_the_start(checkpoint, device, monkeypatch, name):
    def faulty(*args):
        result = getattr(TORCH, name)(*args)
        (args[0] if result is None else result)[..., -1, :] *= 1.2
        return result

    monkeypatch.setattr(splitreel_kernels.triton, "TRITON", dataclasses.replace(TORCH, **{name: faulty}))
    with pytest.raises(OptionError, match=f"{name} differs.*--kernels torch"):
        Engine.load(checkpoint("channel-split"), device=device, kernels="triton")


def test_the_torch_kernels_need_no_triton_and_generating_needs_no_ffmpeg():
    program = """
import sys
sys.modules["triton"] = sys.modules["imageio_ffmpeg"] = None
from splitreel import Engine, VideoRequest
print(Engine.load(kernels="torch").generate(VideoRequest(prompt="red", num_frames=1)).frames.shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(1, 64, 64, 3)\n"
