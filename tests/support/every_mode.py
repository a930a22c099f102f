"""One of four ranks on gloo, which go through every case together: starting ranks anew for each would take minutes.

Arguments: the rank, and a folder with cases.json. It writes what it computed and what it holds there.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from splitreel import Observer, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.moe.tally import RoutingTally
from splitreel.options import EngineOptions
from splitreel.pipeline import Pipeline
from splitreel.placement.ranks.modes import Parallel
from splitreel.placement.ranks.sharing import Ranks
from splitreel.placement.target import Target

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
torch.set_num_threads(1)
for number, case in enumerate(json.loads((folder / "cases.json").read_text())):
    options, request = EngineOptions(**case["options"]), VideoRequest(**case["request"])
    if rank >= len(options.devices):
        continue
    checkpoint, target = Checkpoint.open(options), Target.choose(options, rank)
    store = torch.distributed.FileStore(str(folder / f"store-{number}"))
    with target.current():
        ranks = Ranks(target.device, Parallel.choose(options, checkpoint), rank, store)
        pipeline, request = Pipeline(options, checkpoint, target, ranks, request), checkpoint.card.resolve(request)
        course = pipeline.begin(request, pipeline.planner.plan(request), None, False)
        texts = [torch.tensor(text, device=target.device) for text in case["texts"]]
        before = ranks.bytes_sent
        state = pipeline.denoise(course, texts, Observer())
        latents, tally = state.latents, RoutingTally(state.tally)
        sent = ranks.bytes_sent - before
        pixels = torch.cat(list(pipeline.decode(course, latents, None, lambda: None)))
    save_file({"latents": latents.contiguous(), "pixels": pixels.contiguous()}, folder / f"{number}-{rank}.safetensors")
    models = pipeline.networks.transformers.values()
    held = [key for model in models for key, tensor in model.named_parameters() if not tensor.is_meta]
    (folder / f"{number}-{rank}.json").write_text(json.dumps({"loads": tally.read(), "sent": sent, "held": held}))
