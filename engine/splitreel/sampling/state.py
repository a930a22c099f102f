"""Saves a job between two steps, as bytes from which another process can resume it."""

import hashlib
import re
from dataclasses import dataclass, field

import diffusers
import safetensors.torch
import torch
from torch import Tensor

from splitreel.version import __version__

# The history holds a diffusers scheduler's attributes, so its meaning may change with either package.
VERSION = f"splitreel {__version__}, diffusers {diffusers.__version__}, state 4"
BLANK_CHECKSUM = "0" * 64
CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')  # in the header of the safetensors file


@dataclass(frozen=True)
class ResumeState:
    """Holds everything that a job needs to continue after `done` steps and give the same video."""

    done: int  # steps
    latents: Tensor
    history: dict[str, Tensor]
    routing: dict[str, Tensor]  # the totals of RoutingStats
    step_cache: dict[str, Tensor] = field(default_factory=dict)  # empty once its transformer is done
    skipped: tuple[int, ...] = ()  # steps, from 0

    def to_bytes(self, label: str = "") -> bytes:
        """`label` says what the state belongs to, such as a job and its weights. `from_bytes` needs the same one."""
        tensors = {
            VERSION: torch.tensor(self.done),
            "latents": self.latents,
            "skipped": torch.tensor(self.skipped, dtype=torch.int64),
        }
        tensors |= {f"step_cache:{key}": tensor for key, tensor in self.step_cache.items()}
        tensors |= {f"history:{key}": tensor for key, tensor in self.history.items()}
        tensors |= {f"routing:{key}": tensor for key, tensor in self.routing.items()}
        on_host = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        data = safetensors.torch.save(on_host, {"sha256": BLANK_CHECKSUM})
        blank = BLANK_CHECKSUM.encode()
        return data.replace(blank, _checksum(data, data.index(blank), label), 1)

    @classmethod
    def from_bytes(cls, data: bytes, device: torch.device, label: str = "") -> "ResumeState | None":
        """Returns None if the bytes are damaged, or were written by another version or with another label."""
        stored = CHECKSUM.search(data)
        if stored is None or stored[1] != _checksum(data, stored.start(1), label):
            return None
        tensors = safetensors.torch.load(data)
        if VERSION not in tensors:
            return None
        tensors = {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}

        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

        parts = under("history:"), under("routing:"), under("step_cache:")
        return cls(int(tensors[VERSION]), tensors["latents"], *parts, tuple(tensors["skipped"].tolist()))


def _checksum(data: bytes, offset: int, label: str) -> bytes:
    """Covers the label and every byte of the file, except for the checksum itself, which starts at `offset`."""
    digest, view = hashlib.sha256(label.encode()), memoryview(data)
    digest.update(view[:offset])
    digest.update(view[offset + len(BLANK_CHECKSUM) :])
    return digest.hexdigest().encode()
