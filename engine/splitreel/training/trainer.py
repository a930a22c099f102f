"""One transformer's steps of flow matching."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from splitreel.errors import GenerationError
from splitreel.layers.routing_stats import RoutingStats
from splitreel.layers.runtime import Runtime
from splitreel.training.batches import Draw, NoiseRange, load_batch
from splitreel.training.dataset import read
from splitreel.training.options import TrainOptions
from splitreel.training.recipes import habits
from splitreel.training.router_losses import RouterLosses
from splitreel.training.student import Student, local, whole

WARMUP_SHARE = 0.05  # of the steps; after them the learning rate falls along a cosine
PROTOTYPE_RATE = 0.01  # they are unit vectors that start at random, so the model's rate would leave them there


class Trainer:
    def __init__(
        self,
        student: Student,
        teacher: Student | None,
        noise: NoiseRange,
        no_caption: Tensor,
        options: TrainOptions,
        micro_batch: int,
        accelerator: Accelerator,
    ) -> None:
        self.student, self._teacher, self._noise, self._no_caption = student, teacher, noise, no_caption
        self._options, self._micro_batch, self._accelerator = options, micro_batch, accelerator
        config = student.model.config
        self.weights = habits(config.moe, options)
        self.coach = RouterLosses(config, student.groups, self.weights, options.push_margin, options.seed).to(
            accelerator.device
        )
        self._learned = [parameter for parameter in student.parameters() if parameter.requires_grad]
        # Vectors and modulation tables do not decay. Sharded and whole tensors cannot share a group.
        matrices = {p for key, p in student.named_parameters() if key.endswith("weight") and p.dim() > 1}
        kinds: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for parameter in self._learned:
            kinds[parameter in matrices, isinstance(parameter, DTensor)].append(parameter)
        self._kinds = list(kinds.values())
        groups: list[dict[str, Any]] = [
            *({"params": some, "weight_decay": options.weight_decay * decays} for (decays, _), some in kinds.items()),
            {"params": list(self.coach.parameters()), "lr": PROTOTYPE_RATE},
        ]
        self.optimizer = torch.optim.AdamW(groups, options.learning_rate, (0.9, 0.99), weight_decay=0, fused=True)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]

    def _micro_batches(self, draws: list[Draw]) -> list[list[Draw]]:
        mine = draws[self._accelerator.process_index :: self._accelerator.num_processes]
        return [mine[start : start + self._micro_batch] for start in range(0, len(mine), self._micro_batch)]

    def step(self, step: int, draws: list[Draw]) -> tuple[dict[str, float], RoutingStats]:
        """Gives the step's losses and routing, over all processes."""
        accelerator, coach, tally = self._accelerator, self.coach, RoutingStats()
        if coach.prototypes:
            coach.remember(read(draws[0].example.latents).to(accelerator.device), step, draws[0].seed)
        totals: dict[str, Any] = defaultdict(float)
        for part in self._micro_batches(draws):
            batch = load_batch(part, self._noise, self._options.caption_dropout, self._no_caption, accelerator.device)
            inputs, routed = (batch.noisy, batch.sigmas, batch.texts), coach.begin(batch, step)
            with accelerator.autocast():
                with torch.no_grad():
                    target = batch.noise - batch.clean if self._teacher is None else self._teacher(*inputs, Runtime())
                flow = F.mse_loss(self.student(*inputs, routed.runtime), target)
            parts, share = coach.judge(routed, batch, tally), len(part) * accelerator.num_processes / len(draws)
            ((flow + coach.weigh(parts)) * share).backward()
            for name, value in (parts | {"flow": flow}).items():
                totals[f"loss/{name}"] += value.detach() * share

        norm = self._settle_gradients()
        if not math.isfinite(norm):
            raise GenerationError(
                f"the gradient holds NaN or infinity at step {step + 1}: lower --learning-rate", "nan"
            )
        warmup = math.ceil(WARMUP_SHARE * self._options.steps)
        factor = min(1, (step + 1) / warmup) * (1 + math.cos(math.pi * step / self._options.steps)) / 2
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = factor * rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        tally = RoutingStats(accelerator.reduce(tally.totals, "sum"))
        coach.rebalance(tally)
        figures = {name: value.item() for name, value in accelerator.reduce(dict(totals), "mean").items()}
        return figures | {"gradient_norm": norm, "learning_rate": factor * self._rates[0]}, tally

    def _settle_gradients(self) -> float:
        """Averages what FSDP has not, clips the model's, and gives their norm before that."""
        for parameter in (*self._learned, *self.coach.parameters()):
            if parameter.grad is None:  # a group whose every choice was dropped
                parameter.grad = torch.zeros_like(parameter)
            if self._accelerator.num_processes > 1 and not isinstance(parameter, DTensor):
                parameter.grad = self._accelerator.reduce(parameter.grad, "mean")
        gradients = [[parameter.grad for parameter in kind if parameter.grad is not None] for kind in self._kinds]
        norm = math.hypot(*(whole(torch.nn.utils.get_total_norm(kind)).item() for kind in gradients))
        if 0 < self.weights.clip_norm < norm:
            for gradient in itertools.chain.from_iterable(gradients):
                local(gradient).mul_(self.weights.clip_norm / norm)
        return norm

    @torch.no_grad()
    def validate(self, draws: list[Draw]) -> float:
        """The flow-matching loss on the clips themselves, routed as in inference."""
        total = torch.zeros((), device=self._accelerator.device)
        for (draw,) in ([each] for part in self._micro_batches(draws) for each in part):  # their lengths may differ
            batch = load_batch([draw], self._noise, 0, self._no_caption, total.device)
            with self._accelerator.autocast():
                velocity = self.student(batch.noisy, batch.sigmas, batch.texts, Runtime())
            total += F.mse_loss(velocity, batch.noise - batch.clean)
        if isinstance(self.student, FSDPModule):
            # FSDP keeps the outermost weights whole until a backward pass, and `state` needs their shards.
            self.student.reshard()
        return self._accelerator.reduce(total, "sum").item() / len(draws)

    def state(self) -> dict[str, Tensor]:
        """This process's part of all that steps change, by name. Copying into these tensors restores it."""
        tensors = {f"coach.{key}": tensor for key, tensor in self.coach.state_dict().items()}
        tensors |= {f"bias.{key}": group.router.bias for key, group in self.student.groups.items()}
        for key, parameter in (*self.student.named_parameters(), *self.coach.named_parameters()):
            if parameter.requires_grad:
                if not (moments := self.optimizer.state[parameter]):
                    moments["step"] = torch.zeros((), device=parameter.device)
                    moments |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                tensors |= {f"{key}.{name}": tensor for name, tensor in moments.items()}
                tensors |= {key: parameter} if key.startswith("model.") else {}
        return {key: local(tensor).detach() for key, tensor in tensors.items()}
