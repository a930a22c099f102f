"""One of four ranks on gloo, which go through every case together: starting ranks anew for each would take minutes.

Arguments: the rank, and a folder with cases.json. It writes what it computed and what it holds there.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from splitreel import Observer, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.target import Target
from splitreel.distributed.context import ParallelContext
from splitreel.execution.model_runner import ModelRunner
from splitreel.layers.routing_stats import RoutingStats
from splitreel.options import EngineOptions
from splitreel.planning.parallel import ParallelMode


class CountBytes(Observer):
    def __init__(self, context, counts):
        self.context, self.counts = context, counts

    def progress(self, stage, done, total):
        if stage == "denoise":
            self.counts.append(self.context.bytes_sent)


def keep_pixels(kept, _vae, _inputs, frames):
    for pixels in frames:
        kept.append(pixels.clone())
        yield pixels


rank, folder = int(sys.argv[1]), Path(sys.argv[2])
torch.set_num_threads(1)
for number, case in enumerate(json.loads((folder / "cases.json").read_text())):
    options, request = EngineOptions(**case["options"]), VideoRequest(**case["request"])
    if rank >= len(options.devices):
        continue
    checkpoint, target = Checkpoint.open(options), Target.choose(options, rank)
    store = torch.distributed.FileStore(str(folder / f"store-{number}"))
    with target.current():
        ranks = ParallelContext(target.device, ParallelMode.choose(options, checkpoint), rank, store)
        runner, pixels, sent = ModelRunner(options, checkpoint, target, ranks, request), [], []
        runner.networks.vae.register_forward_hook(partial(keep_pixels, pixels))
        state = runner.run(runner.plan(checkpoint.resolve(request), None), CountBytes(ranks, sent)).state
    latents, pixels, stats, sent = state.latents, torch.cat(pixels), RoutingStats(state.routing), sent[-1] - sent[0]
    save_file({"latents": latents.contiguous(), "pixels": pixels.contiguous()}, folder / f"{number}-{rank}.safetensors")
    models = runner.networks.transformers.values()
    held = [key for model in models for key, tensor in model.named_parameters() if not tensor.is_meta]
    (folder / f"{number}-{rank}.json").write_text(json.dumps({"loads": stats.read(), "sent": sent, "held": held}))
