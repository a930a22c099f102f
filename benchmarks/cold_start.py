"""Makes one MP4 in a new process, as a user of Splitreel or of diffusers would, and prints the seconds of each stage.

Arguments: splitreel or diffusers, the model's folder, the dtype, the request as JSON, and a folder for the results.
"""

import json
import sys
import time
from pathlib import Path


def by_splitreel(model, dtype, request, out):
    """Runs the command `splitreel generate`, and takes the stages' seconds from the video that it saves."""
    from splitreel import Video
    from splitreel_server.cli import main

    save = Video.save

    def save_and_report(video, path):
        save(video, path)
        seconds.update(video.stats["seconds"])

    seconds, Video.save = {}, save_and_report
    sys.argv[1:] = ["generate", request.pop("prompt"), "--model", model, "--dtype", dtype, "--devices", "cpu"]
    sys.argv += [f"--{name.replace('_', '-')}={value}" for name, value in request.items()]
    sys.argv += ["-o", str(out / "video.mp4"), "--save-latents", str(out / "latents.safetensors")]
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
    return seconds


def by_diffusers(model, dtype, request, out):
    import torch
    from diffusers import WanPipeline
    from safetensors.torch import save_file

    from splitreel.media.mp4 import write_mp4
    from splitreel_kernels.cpu.features import NATIVE_BFLOAT16

    dtype = getattr(torch, dtype)  # Where bfloat16 is emulated, a decode in it would take hours.
    pipeline = WanPipeline.from_pretrained(
        model, dtype={"default": dtype, "vae": dtype if NATIVE_BFLOAT16 else torch.float32}
    )
    marks = {"start": time.perf_counter()}

    def after_step(_pipeline, _step, _timestep, tensors):
        marks["denoise"] = time.perf_counter()
        save_file({"latents": tensors["latents"].float().contiguous()}, out / "latents.safetensors")
        return {}

    pipeline.text_encoder.register_forward_hook(lambda *_: marks.update(text=time.perf_counter()))
    generator = torch.Generator().manual_seed(request.pop("seed"))
    frames = pipeline(**request, generator=generator, callback_on_step_end=after_step).frames[0]
    marks["decode"] = time.perf_counter()
    write_mp4(out / "video.mp4", (255 * frames).round().astype("uint8"), 16)
    return {stage: marks[stage] - marks[before] for before, stage in zip(marks, list(marks)[1:], strict=False)}


if __name__ == "__main__":
    program, model, dtype, request, out = sys.argv[1:]
    contender = {"splitreel": by_splitreel, "diffusers": by_diffusers}[program]
    print(json.dumps(contender(model, dtype, json.loads(request), Path(out))))
