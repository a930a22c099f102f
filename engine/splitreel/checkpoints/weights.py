"""The one source of weights: a component's mapped safetensors files, read a tensor at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from splitreel.errors import CheckpointError

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class WeightSource:
    def __init__(self, files: list[Path]) -> None:
        self.folder = files[0].parent
        self._files: dict[str, safe_open] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def check(self, module: nn.Module, unused: tuple[str, ...] = ()) -> None:
        """Refuse anything but exactly the module's tensors, and those whose key starts with one of `unused`."""
        for parameter, keys in tied_keys(module):
            if not any(key in self for key in keys):
                raise CheckpointError(f"{self.folder}: the tensor {keys[0]} is missing")
            for key in filter(self.__contains__, keys):
                stored = self._files[key].get_slice(key)
                if stored.get_shape() != list(parameter.shape):
                    found = f"has shape {stored.get_shape()}, and the configuration needs {list(parameter.shape)}"
                    raise CheckpointError(f"{self.folder}: the tensor {key} {found}")
                if stored.get_dtype() not in FLOAT_TYPES:
                    found = f"is stored as {stored.get_dtype()}, and quantised checkpoints are not read"
                    raise CheckpointError(f"{self.folder}: the tensor {key} {found}")
        for key in sorted(self._files.keys() - module.state_dict().keys()):
            # Some published text-to-video checkpoints carry norm_added_q, which no version of the model reads.
            if not key.startswith(unused) and ".norm_added_q." not in key:
                raise CheckpointError(f"{self.folder}: the tensor {key} has no place in the configured model")


def tied_keys(module: nn.Module) -> list[tuple[nn.Parameter, list[str]]]:
    """Each parameter with all of its names. A file may store a tied weight under any of them."""
    found: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for key, parameter in module.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), (parameter, []))[1].append(key)
    return list(found.values())
