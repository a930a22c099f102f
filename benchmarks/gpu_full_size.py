"""`Engine.generate` on the Triton kernels, with Wan 1.3B at its published size and random weights."""

import tempfile
from pathlib import Path

from full_size import PROMPT, difference, write_published
from splitreel import Engine, VideoRequest
from timing import now

STEPS = 50
# The relative error of the latents after two steps with no guidance. It allows for 30 layers of rounding to bfloat16.
TOLERANCE = 0.05


def rows(scale):
    """Makes a whole video, and then compares a short job's latents with those of the torch kernels."""
    fields = scale.wan_480p | {"prompt": PROMPT, "seed": 0}
    request = VideoRequest(**fields, guidance_scale=5, num_inference_steps=2 if scale.toy else STEPS)
    short_request = VideoRequest(**fields, guidance_scale=1, num_inference_steps=2)
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name, "model"), now()
        write_published(folder, toy=scale.toy)
        yield {"work": "writing Wan 1.3B in float32", "seconds": now() - start}

        start = now()
        with Engine.load(folder, device=scale.device, kernels="triton") as engine:
            yield {"work": "loading it", "seconds": now() - start, "attention": engine.target.kernels.attention_name}
            start = now()
            video = engine.generate(request)
            yield {
                "work": f"its first video: {len(video.frames)} frames, {request.num_inference_steps} guided steps",
                "seconds": now() - start,
                "stage_seconds": video.stats["seconds"],
                "peak_memory_bytes": video.stats["peak_memory_bytes"],
                "planned_peak_bytes": video.stats["planned_peak_bytes"],
            }
            if video.frames.shape != (request.num_frames, request.height, request.width, 3):
                raise AssertionError(f"the frames have the shape {video.frames.shape}")
            if any(frame.min() == frame.max() for frame in video.frames):
                raise AssertionError("a frame is blank")
            latents = engine.generate(short_request).latents
        with Engine.load(folder, device=scale.device, kernels="torch") as engine:
            expected = engine.generate(short_request).latents

    error = difference(latents, expected)
    yield {"work": "two steps on the Triton kernels, against the torch kernels", "relative_error": error}
    if error > TOLERANCE:
        raise AssertionError(f"the Triton kernels' latents differ from the torch kernels' by {error:.3f}")
