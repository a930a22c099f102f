"""Python, the command line and HTTP, on sizes and prompts that nothing was tuned to; start-up; growth of memory."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from memory import measure_alone
from server import SPLITREEL, Server
from splitreel import Engine
from splitreel.training.options import UpcycleOptions
from splitreel.training.upcycle import upcycle
from synthetic import DENSE_DEMO, WAN_1_3B, WAN_14B, write_wan
from timing import race, timed
from whole_video import diffusers, ours

FRAMES = (1, 81, 161)
LANDSCAPE, PORTRAIT = {"width": 80, "height": 48}, {"width": 48, "height": 80}
SHORT, LONG = {"prompt": "a red circle moving left"}, {"prompt": "a blue square moving up " * 100}
SETTINGS = {"negative_prompt": "", "guidance_scale": 2.0, "num_inference_steps": 20}
PEAK = "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
SCRIPT = """
import json, sys, diffusers
from splitreel.media.mp4 import write_mp4
frames = diffusers.WanPipeline.from_pretrained(sys.argv[1])(**json.loads(sys.argv[2])).frames[0]
write_mp4(sys.argv[3], (255 * frames).round().astype("uint8"), 16)
"""


def command(*parts):
    return timed(lambda: subprocess.run(list(map(str, parts)), check=True, capture_output=True))


def rows():
    """Each model runs each length twice, so that both shapes and both prompts come up. A command is timed once."""
    pipeline = diffusers(DENSE_DEMO, "cpu", torch.float32, **SETTINGS)
    with tempfile.TemporaryDirectory() as name:
        for number, kind in enumerate(("dense", "channel-split", "role-split", "top-k")):
            model, out = DENSE_DEMO if kind == "dense" else Path(name, kind), Path(name, "out.mp4")
            if kind != "dense":
                upcycle(str(DENSE_DEMO), model, UpcycleOptions(recipe=kind, layers="1,3"))
            python = ours(Engine.load(model, device="cpu"))
            with Server(tempfile.mkdtemp(dir=name), "--model", model, "--devices", "cpu") as server:
                for (turn, frames), side in itertools.product(enumerate(FRAMES, number), (0, 1)):
                    fields = (LANDSCAPE, PORTRAIT)[side] | (SHORT, LONG)[(turn + side) % 2] | {"num_frames": frames}
                    size, length = f"{fields['width']}x{fields['height']}", len(fields["prompt"])
                    work = f"{kind}, {frames} frames of {size}, {length} characters"
                    yield {"work": work} | one_case(
                        model, fields, out, python, server, pipeline if kind == "dense" else None
                    )


def one_case(model, fields, out, python, server, pipeline):
    contenders = {
        "python": lambda: python(**fields),
        "http": timed(lambda: server.http.post("/v1/videos/sync", json=fields).raise_for_status()),
    } | ({"diffusers": lambda: pipeline(**fields)} if pipeline else {})
    times = race(
        contenders, 3 if fields["num_frames"] == 1 else 1, None if fields["num_frames"] == 1 else {"none": int}
    )
    options = (f"--{key.replace('_', '-')}={value}" for key, value in fields.items() if key != "prompt")
    times["command"] = command(SPLITREEL, "generate", fields["prompt"], "--model", model, "-o", out, *options)()
    if pipeline:
        times["diffusers script"] = command(
            sys.executable, "-P", "-c", SCRIPT, model, json.dumps(SETTINGS | fields), out
        )()
    return {name: stages["total"] for name, stages in times.items()}


def start(repeats=3):
    laps = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            with Server(folder).start(ready=False) as server:
                answers = time.perf_counter() - began
                server.await_ready()
                ready = time.perf_counter() - began
                server.video(server.create())
                laps.append((answers, ready, time.perf_counter() - began))
    medians = map(statistics.median, zip(*laps, strict=True))
    yield {"work": "from the start of serve, with the demo"} | dict(
        zip(("answers", "ready", "first_video"), medians, strict=True)
    )


def growth():
    """A narrow model, so that activations are most of the peak."""
    model = WAN_1_3B | {"num_attention_heads": 2, "ffn_dim": 1024, "num_layers": 2, "text_dim": 64}
    with tempfile.TemporaryDirectory() as name:
        folder = write_wan(Path(name), model, {"base_dim": 2, "num_res_blocks": 1})
        for frames, side in ((29, 256), (157, 256), (77, 512)):
            request = SHORT | {"width": side, "height": side, "num_frames": frames, "num_inference_steps": 1}
            yield {"work": f"{(frames + 3) // 4 * (side // 16) ** 2} tokens"} | measure_alone(folder, None, request)


def upcycling():
    """Two layers of Wan 14B in float32, as it is published. More layers take longer, and no more memory."""
    with tempfile.TemporaryDirectory() as name:
        dense = write_wan(Path(name, "dense"), WAN_14B | {"num_layers": 2}, {"base_dim": 4})
        arguments = [SPLITREEL, "upcycle", dense, Path(name, "out"), "--recipe", "role-split", "--layers", "all"]
        kibibytes = subprocess.check_output([sys.executable, "-c", PEAK, *arguments], text=True).split()[-1]
    yield {"work": "upcycling to role-split at Wan 14B's width", "peak_resident_gib": int(kibibytes) / 2**20}
