"""The inference model, made ready to learn: float32 weights, whole or sharded."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint as recomputed

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.loader import Component
from splitreel.layers.moe.layer import ExpertGroup, MoELayer
from splitreel.layers.runtime import Runtime
from splitreel.models.transformer import predict


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Student(nn.Module):
    """A transformer as one call, which is what FSDP hooks. A teacher is one that learns nothing."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        """On the meta device, until `load`."""
        super().__init__()
        checkpoint.trainable(name)
        self._component = Component(checkpoint, name, torch.float32)
        self.model, self._timesteps = self._component.module.train(), checkpoint.scheduler.num_train_timesteps
        self.layers = [module for module in self.model.modules() if isinstance(module, MoELayer)]
        self.groups: dict[str, ExpertGroup] = {key: group for layer in self.layers for key, group in layer.keyed()}

    def learn(self, moe_only: bool) -> None:
        self.requires_grad_(not moe_only)
        for layer in self.layers:
            layer.requires_grad_(True)
        for group in self.groups.values():
            group.router.bias.requires_grad_(False)  # it only selects

    def recompute_blocks(self) -> None:
        for block in self.model.blocks:
            block.forward = partial(recomputed, block.forward, use_reentrant=False)

    def load(self, device: torch.device, mesh: DeviceMesh | None) -> None:
        """With a mesh, a process never holds more than its share and one block."""
        if mesh is not None:
            unsharded = {group.router.bias for group in self.groups.values()}
            parts = self.model.config.attention_parts()
            once_a_job = [path for part in parts if not part.every_step for path in part.holders]
            for block in self.model.blocks:
                for module in map(block.get_submodule, once_a_job):  # `prepare` uses these outside the block's call
                    if isinstance(module, nn.Linear):
                        # FSDP warns of an output that is a view.
                        module.register_forward_hook(lambda _module, _input, output: output.clone())
                        fully_shard(module, mesh=mesh)
                    else:
                        unsharded.update(module.parameters())
                fully_shard(block, mesh=mesh, ignored_params=unsharded)
            fully_shard(self, mesh=mesh, ignored_params=unsharded)
        self.to_empty(device=device)
        for key, weight in self._component.weights.items():
            parameter = self.model.get_parameter(key)
            if isinstance(parameter, DTensor):  # FSDP gives each process rows in torch.chunk's sizes
                shards = parameter.device_mesh
                weight = weight._replace(
                    rows=slice(shards.get_local_rank() * -(-len(parameter) // shards.size()), None)
                )
            weight.read_into(local(parameter).detach())
        for group in self.groups.values():
            torch.arange(len(group.slots), out=group.slots)

    def forward(self, latents: Tensor, sigmas: Tensor, texts: list[Tensor], run: Runtime) -> Tensor:
        contexts = self.model.prepare(texts, latents.shape, run)
        return predict(self.model, latents, sigmas * self._timesteps, contexts, run, lambda: None).clone()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, one at a time, in the dtypes that they came in. Every process must go through them all."""
        for key, tensor in self.model.state_dict().items():
            yield key, whole(tensor).to("cpu", self._component.source.view(key).dtype)
