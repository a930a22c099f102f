"""`splitreel download`: fetches a model and its LoRAs ahead of time. It does not import torch."""

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel.units import in_decimal_units
from splitreel_server import logs


def download(options: EngineOptions) -> None:
    logs.configure_plain()
    checkpoint = Checkpoint.open(options)  # this fetches the configuration and the LoRAs
    location = checkpoint.location
    sizes = [(name, sum(map(location.size, checkpoint.weight_files(name)))) for name in checkpoint.components]
    sizes.append(("tokenizer", location.size(checkpoint.stored_tokenizer)))
    sizes += [(lora.path.name, lora.path.stat().st_size) for lora in checkpoint.loras]
    sizes.append(("total", sum(size for _, size in sizes)))
    width = max(len(name) for name, _ in sizes)
    for name, size in sizes:
        print(f"{name:<{width}}  {in_decimal_units(size):>9}", flush=True)
    checkpoint.download_weights()
    if location.commit is None:
        print(f"{options.model} is a local model, in {location.folder}")
    else:
        print(f"{options.model} at commit {location.commit} is in {location.folder}")
