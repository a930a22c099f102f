"""Runs a few steps of the operator's model, and compares them with another implementation."""

from importlib.util import find_spec
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.target import Target
from splitreel.engine import Engine
from splitreel.errors import OptionError
from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.config import SHIFT_SETTINGS
from splitreel_kernels.reference import TORCH
from splitreel_server.commands.doctor.finding import Finding, ok_if

SIDE, STEPS = 256, 4
TOLERANCE = {torch.float32: 3e-3, torch.bfloat16: 0.15}  # relative L2


def compare(options: EngineOptions) -> Finding:
    asked, options = options, options.model_copy(update={"quantize": None})
    checkpoint, target = Checkpoint.open(options), Target.choose(options)
    card = checkpoint.card
    sides = {name: min(SIDE, getattr(card.defaults, name)) for name in ("width", "height")}
    plain_prompt = " ".join(card.limits.prompt_words[:8]) or "a red kite moving left over a beach"
    prompt = checkpoint.text_encoder.JSON_EXAMPLE or plain_prompt
    settings = {"num_frames": 5, "num_inference_steps": STEPS, "timesteps": (), "seed": 0}
    settings["sampler"] = checkpoint.scheduler.sampler
    request = card.resolve(VideoRequest.model_validate(sides | settings | {"prompt": prompt, "preset": "exact"}))

    ours, fact = _generate(options, request), f"after {STEPS} steps in {target.dtype_name}"
    if asked.quantize:
        fact += f", FP8 moves the latents by {_difference(_generate(asked, request)[0], ours[0]):.1e}; without it"
    if checkpoint.diffusers_runs_it:
        other, theirs = "diffusers", _by_diffusers(checkpoint, request, target)
    elif target.kernels is not TORCH:
        other, theirs = "the torch kernels", _generate(options.model_copy(update={"kernels": "torch"}), request)
    else:
        return Finding("ok", f"{fact}, the video is finite; diffusers cannot run this model to compare")
    latents, frames = map(_difference, ours, theirs)
    fact += f", the latents differ from those of {other} by {latents:.1e}, and the frames by {frames:.1e}"
    fine = max(latents, frames) < TOLERANCE[target.dtype]
    return ok_if(fact, fine, "try --kernels torch, and report this", "failed")


def _difference(result: Tensor, expected: Tensor) -> float:
    return ((result - expected).norm() / expected.norm()).item()


def _generate(options: EngineOptions, request: ResolvedRequest) -> tuple[Tensor, Tensor]:
    with Engine(options, request) as engine:
        video = engine.generate(request)
    return video.latents, torch.from_numpy(video.frames).float()


def _by_diffusers(checkpoint: Checkpoint, request: ResolvedRequest, target: Target) -> tuple[Tensor, Tensor]:
    if find_spec("accelerate") is None and (target.device.type, target.dtype) != ("cpu", torch.float32):
        raise OptionError("diffusers needs accelerate for this: pip install '.[train]'")
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    pipeline = _load_pipeline(checkpoint, request, target.dtype)
    pipeline.set_progress_bar_config(disable=True)
    if target.device.type == "cuda":
        pipeline.enable_sequential_cpu_offload(device=target.device)
    names = {"prompt", "negative_prompt", "width", "height", "num_frames", "num_inference_steps"}
    fields = request.model_dump(include=names | {"guidance_scale", "guidance_scale_2"})
    last: dict[str, Tensor] = {}

    def keep(_pipeline: object, _step: int, _timestep: object, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        last.update(tensors)
        return {}

    # The pipeline gives its scheduler no generator, so one that adds noise draws it from torch's global generator.
    frames = pipeline(**fields, generator=torch.manual_seed(request.seed), callback_on_step_end=keep).frames
    return last["latents"].float().cpu(), torch.from_numpy(frames[0]).mul(255).round()


def _load_pipeline(checkpoint: Checkpoint, request: ResolvedRequest, dtype: torch.dtype) -> Any:
    """Loads each part by itself, so that diffusers reads the same files that the engine has chosen."""
    location = checkpoint.location
    configs = checkpoint.transformers | {"vae": checkpoint.vae}
    classes = {name: getattr(diffusers, config.CLASSES[0]) for name, config in configs.items()}
    classes["text_encoder"] = transformers.AutoModelForTextEncoding
    networks = {
        name: classes[name].from_pretrained(
            location.folder / name, dtype=dtype, variant=location.weights(name).variant, use_safetensors=True
        )
        for name in checkpoint.components
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(checkpoint.tokenizer.path))
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # padding is masked, so any token will do

    saved = checkpoint.scheduler
    settings = saved.saved_settings()
    if setting := SHIFT_SETTINGS[saved.class_name]:
        settings[setting] = request.flow_shift
    scheduler = getattr(diffusers, saved.class_name).from_config(settings)

    if len(checkpoint.transformers) == 1:
        networks["transformer"] = networks.pop(next(iter(checkpoint.transformers)))
    ratio = None if checkpoint.boundary is None else checkpoint.boundary / saved.num_train_timesteps
    return getattr(diffusers, str(checkpoint.family.diffusers_pipeline))(
        tokenizer=tokenizer, scheduler=scheduler, boundary_ratio=ratio, **networks
    )
