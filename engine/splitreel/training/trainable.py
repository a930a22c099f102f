"""Prepares the inference model for training, with float32 weights that may be sharded by FSDP."""

import math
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


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def unsharded(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class TrainableTransformer(nn.Module):
    """Wraps a transformer's whole prediction in one `forward`, which FSDP can hook. A teacher is a frozen one."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        """Builds the model on the meta device, where it stays until `load`."""
        super().__init__()
        checkpoint.trainable(name)
        self._component = Component(checkpoint, name, torch.float32)
        self.model, self._timesteps = self._component.module.train(), checkpoint.scheduler.num_train_timesteps
        self.layers = [module for module in self.model.modules() if isinstance(module, MoELayer)]
        self.groups: dict[str, ExpertGroup] = {key: group for layer in self.layers for key, group in layer.keyed()}

    def unfreeze(self, moe_only: bool) -> None:
        self.requires_grad_(not moe_only)
        for layer in self.layers:
            layer.requires_grad_(True)
        for group in self.groups.values():
            group.router.bias.requires_grad_(False)  # It only selects experts, so it has no gradient.

    def enable_gradient_checkpointing(self) -> None:
        for block in self.model.blocks:
            block.forward = partial(recomputed, block.forward, use_reentrant=False)

    def load(self, device: torch.device, mesh: DeviceMesh | None) -> None:
        """Reads the weights. With a mesh, each process reads only its shard of them."""
        if mesh is not None:
            replicated = {group.router.bias for group in self.groups.values()}
            parts = self.model.config.attention_parts()
            # `prepare` calls these modules outside their block's `forward`, so the block's hooks cannot gather them.
            used_in_prepare = [path for part in parts if not part.every_step for path in part.holders]
            for block in self.model.blocks:
                for module in map(block.get_submodule, used_in_prepare):
                    if isinstance(module, nn.Linear):
                        # FSDP warns of an output that is a view.
                        module.register_forward_hook(lambda _module, _input, output: output.clone())
                        fully_shard(module, mesh=mesh)
                    else:
                        replicated.update(module.parameters())
                fully_shard(block, mesh=mesh, ignored_params=replicated)
            fully_shard(self, mesh=mesh, ignored_params=replicated)
        self.to_empty(device=device)
        for key, weight in self._component.weights.items():
            parameter = self.model.get_parameter(key)
            if isinstance(parameter, DTensor):  # FSDP divides the rows as torch.chunk does.
                rows_each = math.ceil(len(parameter) / parameter.device_mesh.size())
                weight = weight._replace(rows=slice(parameter.device_mesh.get_local_rank() * rows_each, None))
            weight.read_into(local_shard(parameter).detach())
        for group in self.groups.values():
            torch.arange(len(group.slots), out=group.slots)

    def forward(self, latents: Tensor, sigmas: Tensor, texts: list[Tensor], run: Runtime) -> Tensor:
        contexts = self.model.prepare(texts, latents.shape, run)
        return predict(self.model, latents, sigmas * self._timesteps, contexts, run, lambda: None).clone()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the weights one at a time, in the checkpoint's dtypes. Every process must iterate to the end."""
        for key, tensor in self.model.state_dict().items():
            yield key, unsharded(tensor).to("cpu", self._component.source.view(key).dtype)
