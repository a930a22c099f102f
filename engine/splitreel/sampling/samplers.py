"""How a velocity moves the latents. A sampler is made for one job, and its history dies with it."""

import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor

from splitreel.models.config import SchedulerConfig
from splitreel.request import ResolvedRequest


class UniPC:
    def __init__(self, config: SchedulerConfig, request: ResolvedRequest) -> None:
        self._scheduler = UniPCMultistepScheduler.from_config(config.model_dump(), flow_shift=request.flow_shift)
        self._scheduler.set_timesteps(request.num_inference_steps)
        self._scheduler.set_begin_index(0)
        self.timesteps: Tensor = self._scheduler.timesteps  # on the CPU

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        moved: Tensor = self._scheduler.step(velocity, self.timesteps[index], latents, return_dict=False)[0]
        return moved

    def history(self) -> dict[str, Tensor]:
        """What the next step needs besides the latents. The scheduler replaces these tensors, and never alters one."""
        scheduler = self._scheduler
        outputs = {f"output_{age}": output for age, output in enumerate(scheduler.model_outputs) if output is not None}
        orders = torch.tensor([scheduler.this_order, scheduler.lower_order_nums])
        return outputs | {"last_sample": scheduler.last_sample, "orders": orders}

    def restore(self, done: int, history: dict[str, Tensor]) -> None:
        scheduler = self._scheduler
        scheduler.set_begin_index(done)
        scheduler.model_outputs = [history.get(f"output_{age}") for age in range(len(scheduler.model_outputs))]
        scheduler.last_sample = history["last_sample"]
        scheduler.this_order, scheduler.lower_order_nums = history["orders"].tolist()
