"""Reads a LoRA's keys, in the spellings of the common training tools, as parts of a checkpoint's modules."""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from splitreel.models.family import LoraNames

# torch.compile, DDP, FSDP, activation checkpointing and PEFT put these names anywhere in a module's path.
WRAPPERS = r"_orig_mod|_(?:checkpoint|fsdp|offload)_wrapped_module|_fpw_module|module|base_layer"
# A trainer holds the transformer under these names. Other prefixes may mean another network, such as a ControlNet.
PREFIXES = "base_model|model|diffusion_model|pipe|pipeline|dit|unet|net|generator|transformer"
OWN_PREFIXES = {"transformer": "transformer_1|high_noise_model", "transformer_2": "transformer_2|dit2|low_noise_model"}
# Kohya's format starts with one of these, and has underscores in place of dots.
KOHYA_PREFIX = re.compile(r"(?:lora_unet|lora_transformer|lycoris)_+")
ADAPTER = r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?"
ROLES = {
    "down": re.compile(rf"\.lora[._](?:A|down){ADAPTER}(?:\.weight)?$"),
    "up": re.compile(rf"\.lora[._](?:B|up){ADAPTER}(?:\.weight)?$"),
    "up_bias": re.compile(rf"\.lora_B{ADAPTER}\.bias$"),
    "alpha": re.compile(r"\.(?:lora_)?alpha$"),
    **{name: re.compile(rf"\.{name}$") for name in ("diff", "diff_b", "diff_m")},
}


class LoraTensor(NamedTuple):
    """Holds one tensor of a LoRA file, with the names by which a pattern may refer to its module."""

    key: str
    tensor: Tensor
    names: tuple[str, ...]  # the module's path in the key, that without prefixes, and the checkpoint's name for it


def tensors_by_module(
    tensors: dict[str, Tensor], shapes: dict[str, list[int]], transformer: str, other_names: LoraNames
) -> dict[str, dict[str, LoraTensor]]:
    """Groups the tensors by the module that they change, and then by their role. Raises ValueError for a stray key."""
    spellings, modules = _spellings(shapes, other_names), defaultdict[str, dict[str, LoraTensor]](dict)
    adapters = set()
    for key, tensor in tensors.items():
        path, role, adapter = _split(key)
        bare = _without_prefixes(path, transformer)
        name = bare.replace(".", "_")
        if role == "diff_m":  # The key may name the modulation table, or the block that has it.
            name, role = name.removesuffix("_modulation") + "_modulation", "diff"
        if name not in spellings:
            raise ValueError(f"its key {key!a} matches nothing in the {transformer}")
        if adapter is not None:
            adapters.add(adapter)
        if len(adapters) > 1:
            raise ValueError(f"it holds several adapters, {sorted(adapters)!a}: save each to a file of its own")
        parts = modules[spellings[name]]
        if role in parts:
            raise ValueError(f"its keys {parts[role].key!a} and {key!a} are for the same tensor")
        parts[role] = LoraTensor(key, tensor, (path, bare, spellings[name]))
    return modules


def _spellings(shapes: dict[str, list[int]], other_names: LoraNames) -> dict[str, str]:
    """Maps each name of a module, with underscores for dots as Kohya has them, to its name in the checkpoint."""
    names: dict[str, str] = {}
    for module in {re.sub(r"\.(weight|bias)$", "", key) for key in shapes}:
        original = module
        for pattern, replacement in other_names:
            original = re.sub(pattern, replacement, original)
        names |= {module.replace(".", "_"): module, original.replace(".", "_"): module}
    return names


def _split(key: str) -> tuple[str, str, str | None]:
    """Gives the module's path, the tensor's role and the adapter's name. The path is empty if the role is unknown."""
    unwrapped = ".".join(name for name in key.split(".") if not re.fullmatch(WRAPPERS, name))
    for role, pattern in ROLES.items():
        if match := pattern.search(unwrapped):
            return unwrapped[: match.start()], role, match.groupdict().get("adapter")
    return "", "", None


def _without_prefixes(path: str, transformer: str) -> str:
    prefixes = f"{PREFIXES}|{OWN_PREFIXES[transformer]}"
    path = re.sub(rf"^(?:(?:{prefixes})\.)+", "", path)
    if not (kohya := KOHYA_PREFIX.match(path)):
        return path
    path = re.sub(rf"_(?:{WRAPPERS})(?=_|$)", "", f"__{path[kohya.end() :]}").lstrip("_")
    return re.sub(r"^(?:(?:base_model|model|diffusion_model)_)+", "", path)
