"""Reads a LoRA file as changes to a checkpoint's tensors. Every key is used, or the file is refused."""

import math
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitreel.checkpoints.lora.files import LoraFile
from splitreel.checkpoints.lora.keys import LoraTensor, tensors_by_module
from splitreel.checkpoints.lora.scales import read_scales
from splitreel.errors import CheckpointError
from splitreel.models.family import LoraNames


class Change(NamedTuple):
    """Adds scale · up · down to a tensor, or scale · up if there is no `down`."""

    scale: float
    up: Tensor
    down: Tensor | None = None

    def add_to(self, tensor: Tensor) -> None:
        """Changes a float32 tensor in place."""
        if self.down is None:
            tensor.add_(self.up.view_as(tensor), alpha=self.scale)
        else:
            up, down = self.up.float().flatten(1), self.down.float().flatten(1)
            tensor.view(len(tensor), -1).addmm_(up, down, alpha=self.scale)


def read_lora(file: LoraFile, shapes: dict[str, list[int]], other_names: LoraNames) -> list[tuple[str, Change]]:
    """Gives the changes to a checkpoint whose tensors have these keys and shapes."""
    try:
        with safe_open(file.path, "pt") as opened:
            tensors, header = {key: opened.get_tensor(key) for key in opened.keys()}, opened.metadata() or {}  # noqa: SIM118
        if not tensors:
            raise ValueError("it holds no tensor")
        modules = tensors_by_module(tensors, shapes, file.transformer, other_names)
        for module, parts in modules.items():
            _check(module, parts, shapes)
        scales = read_scales(file, header, {module: parts for module, parts in modules.items() if "down" in parts})
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot apply the LoRA {file.path}: {error}") from error

    changes, strength = [], file.pinned.strength
    for module, parts in modules.items():
        for role, part in parts.items():
            target = _target(module, role, shapes)
            if role in ("up", "up_bias"):
                down = parts["down"].tensor if role == "up" else None
                changes.append((target, Change(strength * scales[module], part.tensor, down)))
            elif role in ("diff", "diff_b"):
                changes.append((target, Change(strength, part.tensor)))
    # A weight gets its low-rank change first, so that the rounding does not depend on the order of the keys.
    return sorted(changes, key=lambda change: change[1].down is None)


def _target(module: str, role: str, shapes: dict[str, list[int]]) -> str:
    if role in ("diff_b", "up_bias"):
        return f"{module}.bias"
    return module if module in shapes else f"{module}.weight"


def _check(module: str, parts: dict[str, LoraTensor], shapes: dict[str, list[int]]) -> None:
    """Raises ValueError unless these tensors are complete, hold numbers and fit the module."""
    for role in ("down", "up", "alpha", "up_bias", "diff", "diff_b"):
        if role not in parts:
            continue
        key, tensor, _ = parts[role]
        if not role.startswith("diff") and not {"down", "up"} <= parts.keys():
            raise ValueError(f"its key {key!a} lacks the matrix that goes with it")
        if role == "alpha":
            continue
        if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.float().isfinite().all():
            raise ValueError(f"its key {key!a} is quantised, or holds NaN or infinity")
        target = _target(module, role, shapes)
        outputs, *inputs = shapes.get(target, [0])
        if role == "down":
            fits = tensor.dim() >= 2 and len(tensor) > 0 and tensor[0].numel() == math.prod(inputs)
        elif role == "up":
            fits = tensor.dim() >= 2 and tensor.flatten(1).shape == (outputs, len(parts["down"].tensor))
        else:
            fits = [size for size in (outputs, *inputs) if size != 1] == [size for size in tensor.shape if size != 1]
        if target not in shapes or not fits:
            there = f"has shape {shapes[target]}" if target in shapes else "does not exist"
            raise ValueError(f"its key {key!a} has shape {list(tensor.shape)}, and the model's {target} {there}")
