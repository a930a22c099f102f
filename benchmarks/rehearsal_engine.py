"""Runs `Engine.generate` on the fake GPU. Everything that the rehearsal knows of the engine's insides is here."""

import contextlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import synthetic
from rehearsal_cuda import MEMORY, FakeGpu, Work, forbid_wait
from rehearsal_triton import Launch, launch_on
from splitreel import Engine, Observer, VideoRequest
from splitreel.checkpoints.weights import stored_key
from splitreel.models.lingbot.config import EXAMPLE
from splitreel.models.wan.config import WanConfig
from splitreel.training.options import UpcycleOptions
from splitreel.training.recipes import sparse_config

# The waits that a step or a decoded latent frame may have: how many, by the function that waits.
ALLOWED_WAITS = {
    "ModelRunner._denoise": 1,  # checks the latents for NaN as the step ends, which also makes the progress true
    "ParallelContext.leader_says": 1,  # the `fast` preset decides whether to skip the step
    "FrameCollector.add": 2,  # checks the pixels for NaN, and copies them to the host
    # The samplers wait after the transformer's last launch, when the step is about to wait anyway.
    "UniPCMultistepScheduler.multistep_uni_c_bh_update": 4,  # diffusers uploads three sigmas, and solves a system
    "UniPCMultistepScheduler.multistep_uni_p_bh_update": 3,  # it uploads three sigmas
    "Renoise.step": 1,  # noise is drawn on the CPU, so that a seed means the same on every device
    "Dmd.step": 1,
}
# Fake tensors have no values. The host reads True from them, except in these functions.
VALUES_READ = {"ParallelContext.smallest": MEMORY, "ParallelContext.leader_says": False}
POOLED = ("weight", "bias", "gate", "weight_scale", "gate_scale")  # the parameters of `_project` that hold experts


class Model(NamedTuple):
    transformer: dict[str, Any]
    vae: dict[str, Any]
    frames: int
    recipe: str | None = None


TI2V_VAE = synthetic.TI2V_VAE | {"latents_mean": [0] * 48, "latents_std": [1] * 48}
MODELS = {
    "wan-1.3b": Model(synthetic.WAN_1_3B, {}, 81),
    "wan-5b": Model(synthetic.WAN_5B, TI2V_VAE, 121),
    "wan-14b": Model(synthetic.WAN_14B, {}, 81),
    "channel-split": Model(synthetic.WAN_14B, {}, 81, "channel-split"),
    "role-split": Model(synthetic.WAN_14B, {}, 81, "role-split"),
    "top-k": Model(synthetic.WAN_14B, {}, 81, "top-k"),
    "lingbot-30b": Model(synthetic.LINGBOT_30B, {}, 121),
}
VAES = {"wan2.1-vae": "wan-1.3b", "wan2.2-vae": "wan-5b"}  # with a model that has it
SIZES = {"480p": (832, 480), "720p": (1280, 720)}


class ShapesOnly:
    """Stands in for a component's weight files."""

    def __init__(self, checkpoint: Any, component: str) -> None:
        self._shapes: dict[str, torch.Size] = {}

    def check(self, module: nn.Module) -> None:
        self._shapes = {stored_key(module, key): parameter.shape for key, parameter in module.named_parameters()}

    def check_unchanged(self) -> None:
        """There are no files to change."""

    def __contains__(self, key: str) -> bool:
        return key in self._shapes

    def view(self, key: str) -> Tensor:
        return torch.zeros(()).expand(self._shapes[key])


def install(capability: int) -> FakeGpu:
    """Gives this process a fake GPU, and removes the parts of the engine that need values or streams."""
    gpu = FakeGpu(capability)
    gpu.install()
    launch_on(gpu, _touched_parts)
    transport = mock.Mock(**{"take_stalled_seconds.return_value": 0.0})
    stand_ins = {
        "splitreel.checkpoints.loader.WeightSource": ShapesOnly,
        "splitreel.checkpoints.loader.Weight.read_into": lambda weight, place, **_: place,
        "splitreel.offload.cache.CudaTransport": lambda device: transport,
        "splitreel.execution.model_runner.check_fp8": lambda *_: None,
        "splitreel.execution.model_runner.check_kernels": lambda *_: None,
        "splitreel_kernels.attention.FLASH": (),  # an installed FlashAttention would need a real GPU
    }
    for name, stand_in in stand_ins.items():
        mock.patch(name, stand_in).start()
    return gpu


def _touched_parts(launch: Launch) -> dict[str, Tensor]:
    """A pool holds the experts of all layers, and one launch reads those of one layer."""
    if launch.kernel.name != "_project":
        return launch.tensors
    experts = len(launch.tensors["slots"])
    return {name: tensor[:experts] if name in POOLED else tensor for name, tensor in launch.tensors.items()}


def _write_configuration(folder: Path, model: Model, layers: int | None) -> None:
    """The text encoder has its published width and one layer, and the tokenizer is a test fixture's."""
    transformer = dict(model.transformer)
    if "depth" in transformer:
        synthetic.write_lingbot_configuration(folder, transformer | {"depth": layers or transformer["depth"]})
        shutil.copytree(synthetic.FIXTURES / "lingbot/model/processor", folder / "processor")
        text = {"text_config": synthetic.QWEN_4B | {"num_hidden_layers": 1}}
    else:
        transformer["num_layers"] = layers or transformer["num_layers"]
        if model.recipe is not None:
            moe = sparse_config(WanConfig(**transformer), UpcycleOptions(recipe=model.recipe))
            transformer["moe"] = moe.model_dump()
        synthetic.write_configuration(folder, [transformer], model.vae)
        shutil.copytree(synthetic.DENSE_DEMO / "tokenizer", folder / "tokenizer")
        text = {"num_layers": 1}
    synthetic.edit_json(folder / "text_encoder/config.json", **text)


class Finished(Exception):
    """Ends a video once the rehearsal has seen enough of it."""


class Recorder(Observer):
    """Splits the GPU's work into the steps of one stage, and refuses the waits that a step may not have."""

    def __init__(self, gpu: FakeGpu, stage: str, steps: int) -> None:
        self.steps: list[Work] = []
        self._gpu, self._stage, self._wanted = gpu, stage, steps
        self._waits: Counter[str] = Counter()

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage == self._stage and done:
            self.steps.append(self._gpu.work)
        if len(self.steps) == self._wanted:
            raise Finished
        self._gpu.work, self._waits = Work(), Counter()

    def on_wait(self, function: str, cause: str) -> Any:
        """The first step may wait as it likes, since it includes the uploads that are made once for a video."""
        self._waits[function] += 1
        if self.steps and self._waits[function] > ALLOWED_WAITS.get(function, 0):
            forbid_wait(function, cause)
        return VALUES_READ.get(function, True)


@contextlib.contextmanager
def loaded(gpu: FakeGpu, model: str, fp8: bool, layers: int | None) -> Iterator[Engine]:
    """An engine in bfloat16 on the fake GPU. With no `layers`, the model has its published depth."""
    with tempfile.TemporaryDirectory() as folder, gpu:
        _write_configuration(Path(folder), MODELS[model], layers)
        gpu.on_wait = lambda function, cause: VALUES_READ.get(function, True)
        yield Engine.load(folder, device="cuda", quantize="fp8" if fp8 else None)


def record(gpu: FakeGpu, engine: Engine, stage: str, steps: int, **request: Any) -> list[Work]:
    """The work of each of the first `steps` of a stage: denoising steps, or latent frames for "decode"."""
    recorder = Recorder(gpu, stage, steps)
    gpu.on_wait = recorder.on_wait
    with contextlib.suppress(Finished):
        engine.generate(VideoRequest(prompt=EXAMPLE, seed=0, **request), recorder)
    return recorder.steps


def _video(engine: Engine, model: str, size: str) -> dict[str, int]:
    """Wan 5B needs a multiple of 32, so its 720p has 704 rows."""
    width, height = SIZES[size]
    height -= height % engine.card.abilities.height_multiple
    return {"width": width, "height": height, "num_frames": MODELS[model].frames}


def rehearse(gpu: FakeGpu, name: str, size: str, layers: int | None) -> Iterator[tuple[str, Work]]:
    """Describes each kind of step that a model or VAE has, and gives its work."""
    if name in VAES:
        with loaded(gpu, VAES[name], fp8=False, layers=1) as engine:
            # The first latent frame has no history, and the second has none in the upsamplers.
            frames = record(gpu, engine, "decode", 3, num_inference_steps=1, **_video(engine, VAES[name], size))
        yield "bfloat16, a latent frame", frames[-1]
        return
    for numbers in ("bfloat16", "FP8"):
        with loaded(gpu, name, numbers == "FP8", layers) as engine:
            # Of 13 steps with this preset, the fourth is the first with sparse attention. No step is skipped here.
            request = _video(engine, name, size) | {"preset": "fast", "num_inference_steps": 13}
            *_, dense, sparse = record(gpu, engine, "denoise", 4, **request)
        yield f"{numbers}, a step with dense attention", dense
        yield f"{numbers}, a step with sparse attention", sparse
