"""Builds a network on the meta device, checks it against its files, and fills its parameters."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.weights import EVERY_ROW, Form, WeightSource, stored_key, tied_keys
from splitreel.device.target import Target
from splitreel.errors import CheckpointError, OptionError
from splitreel.layers.attention import SelfAttention
from splitreel.layers.linear import Linear
from splitreel.layers.moe.layer import ExpertGroup
from splitreel.models.text_encoder import TextEncoder
from splitreel_kernels.interface import FP8

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
FP8_MULTIPLE = 16  # of a matrix's sides, on a GPU


class Weight(NamedTuple):
    """Describes one parameter of a module, and the stored tensors that make it when they are concatenated."""

    owner: nn.Module
    name: str
    template: Tensor  # on the meta device, with the shape, dtype and strides that the parameter needs
    source: WeightSource
    keys: list[str]
    rows: slice = EVERY_ROW  # the part that this rank holds
    form: Form = "plain"

    @property
    def usable_as_stored(self) -> bool:
        """Tells whether the file holds exactly the numbers that the parameter needs."""
        return len(self.keys) == 1 and self.source.holds_as(self.keys[0], self.template.dtype) and self.form == "plain"

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_like(self.template, device=device)

    def pieces(self, place: Tensor) -> Iterator[tuple[Tensor, str]]:
        """Yields the part of `place` that each stored tensor fills, with that tensor's key."""
        return zip(place.tensor_split(len(self.keys)), self.keys, strict=True)

    def read_into(self, place: Tensor, read_again: bool = False) -> Tensor:
        """Fills `place`, which may have room for only the first rows. With `read_again`, costly results are kept."""
        for piece, key in self.pieces(place):
            self.source.read_ahead(key)
            stored = key, self.rows, self.form
            values = self.source.mapped(*stored, place.dtype) if read_again else self.source.read(*stored)
            piece.copy_(values[: len(piece)])
            self.source.release_pages(key)
        return place

    def bind(self, tensor: Tensor) -> None:
        setattr(self.owner, self.name, nn.Parameter(tensor, requires_grad=False))


class Component:
    """Loads one network of a checkpoint. `weights` holds, by key, each parameter that is still to be loaded.

    A network's class may list `FLOAT32`, the parts of keys that keep that dtype, and may set `CHANNELS_LAST`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        dtype: torch.dtype,
        fuse: bool = False,
        build: Callable[[], nn.Module] | None = None,
    ) -> None:
        """`build` makes another network than the one that generating uses, such as the VAE with its encoder."""
        self._checkpoint, self._dtype, self.source = checkpoint, dtype, WeightSource(checkpoint, name)
        try:
            with torch.device("meta"):
                self.module: Any = (build() if build else checkpoint.build(name)).eval()
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self.source.folder}/config.json does not describe a model: {error!r}") from error
        self.source.check(self.module)
        fused = _fuse_projections(self.module) if fuse else {}
        self.weights = {keys[0]: self._describe(each, keys, fused) for each, keys in tied_keys(self.module)}

    def _describe(self, parameter: Tensor, keys: list[str], fused: dict[str, list[str]]) -> Weight:
        module, (path, _, name) = self.module, keys[0].rpartition(".")
        dtype = torch.float32 if set(getattr(module, "FLOAT32", ())) & set(keys[0].split(".")) else self._dtype
        layout = CHANNELS_LAST.get(parameter.dim()) if getattr(module, "CHANNELS_LAST", False) else None
        template = torch.empty(parameter.shape, dtype=dtype, device="meta", memory_format=layout)
        spellings = (stored_key(module, key) for key in keys)
        stored = fused.get(keys[0]) or [next(key for key in spellings if key in self.source)]
        return Weight(module.get_submodule(path), name, template, self.source, stored)

    def keys_under(self, paths: Iterable[str]) -> list[str]:
        return [key for path in paths for key, _ in self.module.get_submodule(path).named_parameters(path)]

    def load(self, device: torch.device) -> None:
        for weight in self.weights.values():
            weight.bind(weight.read_into(weight.allocate(device)))

    def text_encoder(self, device: torch.device) -> TextEncoder:
        """Wraps this component, which is the text encoder. Its vocabulary of two gigabytes stays in the file."""
        vocabulary, dtype = self.weights.pop(self._checkpoint.text_encoder.VOCABULARY), self._dtype
        table = self.source.view(*vocabulary.keys)
        return TextEncoder(self.module, self._checkpoint.tokenizer, lambda ids: table[ids].to(device, dtype))

    def keep_experts(self, experts: dict[str, range]) -> None:
        """Narrows each group to this rank's experts. The others are never read."""
        for path, group in self.module.named_modules():
            if isinstance(group, ExpertGroup):
                group.local_experts = own = experts[group.config.name]
                for key in (key for key in self.keys_under([path]) if ".router." not in key):
                    weight = self.weights.pop(key)
                    if own:
                        rows = slice(own.start, own.stop)
                        self.weights[key] = weight._replace(template=weight.template[rows], rows=rows)

    def round_to_fp8(self, paths: Iterable[str], target: Target) -> None:
        """Makes these modules' matrices FP8. Each gets a scale for every output, which moves with it as a bias does."""
        for key in self.keys_under(paths):
            weight, path = self.weights[key], key.removesuffix(".weight")
            shape = weight.template.shape
            if weight.name != "weight" or len(shape) < 2:
                continue
            if target.device.type == "cuda" and any(side % FP8_MULTIPLE for side in shape[-2:]):
                sides = f"{path} is {shape[-2]}×{shape[-1]}"
                raise OptionError(f"FP8 needs widths that are multiples of {FP8_MULTIPLE}, and {sides}")
            scales = weight._replace(name="scale", template=torch.empty(shape[:-1], device="meta"), form="scales")
            scales.bind(scales.template)
            self.weights[key] = weight._replace(template=weight.template.to(FP8), form="fp8")
            self.weights[f"{path}.scale"] = scales
            if isinstance(weight.owner, Linear):
                weight.owner.quantize = target.kernels.quantize_rows


def _fuse_projections(model: nn.Module) -> dict[str, list[str]]:
    """Joins each attention's Q, K and V projections. Returns each new parameter's key, with the keys that make it."""
    parts = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, SelfAttention):
            width, bias = module.to_q.in_features, module.to_q.bias is not None
            module.to_qkv = Linear(width, 3 * width, bias, device="meta")
            del module.to_q, module.to_k, module.to_v
            for kind in ("weight", "bias"):
                parts[f"{name}.to_qkv.{kind}"] = [f"{name}.to_{letter}.{kind}" for letter in "qkv"]
    return parts
