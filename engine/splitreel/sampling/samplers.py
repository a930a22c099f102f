"""How a velocity moves the latents. A sampler is made for one job, and its history and noise die with it."""

import inspect
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitreel.errors import CheckpointError, RequestError
from splitreel.request import ResolvedRequest
from splitreel.sampling.config import SHIFT_SETTINGS, UNIPC, SchedulerConfig

FLOW_UNIPC_FIRST_SIGMA = float(np.float32(0.999))


def warp(sigmas: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def _diffusers_scheduler(name: str, settings: dict[str, Any], steps: int, **schedule: Any) -> Any:
    """Ready for its first step, as `WanPipeline` makes it."""
    import diffusers

    try:
        scheduler = getattr(diffusers, name).from_config(settings)
        scheduler.set_timesteps(steps, **schedule)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise CheckpointError(f"diffusers cannot run {name} with the model's scheduler_config.json: {error}") from error
    scheduler.set_begin_index(0)
    return scheduler


class Sampler(ABC):
    timesteps: Tensor  # on the CPU
    sigmas: list[float]  # one more than the timesteps: the last is 0

    def __init__(self, config: SchedulerConfig, request: ResolvedRequest, shape: tuple[int, ...]) -> None:
        self._config, self._shape, self._generator = config, shape, torch.Generator().manual_seed(request.seed)
        self._plan(request)
        if config.lowest_timestep is not None and (lowest := float(self.timesteps.min())) < config.lowest_timestep:
            raise RequestError(
                f"these steps go down to timestep {lowest:g}, and those below {config.lowest_timestep:g} need a "
                "transformer_2, which the model lacks: add it, or set boundary_ratio to null in model_index.json",
                "num_inference_steps",
            )

    def noise(self) -> Tensor:
        """The first draw is the starting latents, as diffusers draws them."""
        return torch.randn(self._shape, generator=self._generator, dtype=torch.float32)

    @abstractmethod
    def _plan(self, request: ResolvedRequest) -> None: ...

    @abstractmethod
    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor: ...

    def history(self) -> dict[str, Tensor]:
        """What the next step needs besides the latents."""
        return {"generator": self._generator.get_state()}

    def restore(self, done: int, history: dict[str, Tensor]) -> None:
        self._generator.set_state(history["generator"].cpu())


class UniPC(Sampler):
    def _plan(self, request: ResolvedRequest) -> None:
        config, steps, sigmas = self._config, request.num_inference_steps, None
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        if config.class_name == UNIPC:
            settings = config.saved_settings()
        elif config.by_diffusers:  # the saved settings are another scheduler's
            settings = flow | {"num_train_timesteps": config.num_train_timesteps}
        else:
            settings = config.saved_settings() | flow
            settings.pop("shift", None)  # the request's takes its place
            sigmas = np.linspace(FLOW_UNIPC_FIRST_SIGMA, 0, steps + 1)[:-1]
        self._scheduler = _diffusers_scheduler(
            UNIPC, settings | {"flow_shift": request.flow_shift}, steps, sigmas=sigmas
        )
        self.timesteps, self.sigmas = self._scheduler.timesteps, self._scheduler.sigmas.tolist()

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


class SavedScheduler(Sampler):
    """Steps with the scheduler that the model was saved with. Heun's and the like take two timesteps for a step."""

    def _plan(self, request: ResolvedRequest) -> None:
        name, settings = self._config.class_name, self._config.saved_settings()
        if request.flow_shift != self._config.saved_shift:
            if (setting := SHIFT_SETTINGS[name]) is None:
                raise RequestError(f"the model's {name} has no shift: leave flow_shift out", "flow_shift")
            settings[setting] = request.flow_shift
        self._scheduler = scheduler = _diffusers_scheduler(name, settings, request.num_inference_steps)
        self.timesteps, self.sigmas = scheduler.timesteps, scheduler.sigmas.tolist()
        draws_noise = "generator" in inspect.signature(scheduler.step).parameters
        self._step_options = {"generator": self._generator} if draws_noise else {}
        self._untouched = self._attributes()

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        timestep = self.timesteps[index]
        moved: Tensor = self._scheduler.step(velocity, timestep, latents, return_dict=False, **self._step_options)[0]
        return moved

    def _attributes(self) -> dict[str, Any]:
        """The scheduler's attributes. An item of a list is named NAME.INDEX."""
        attributes: dict[str, Any] = {}
        for name, value in vars(self._scheduler).items():
            if isinstance(value, list):
                attributes |= {f"{name}.{index}": item for index, item in enumerate(value)}
            else:
                attributes[name] = value
        return attributes

    def history(self) -> dict[str, Tensor]:
        """Schedulers have no interface for their state, so this is every attribute that the steps have replaced."""
        history = super().history()
        for name, value in self._attributes().items():
            if name in self._untouched and self._untouched[name] is value:
                continue
            if isinstance(value, Tensor):
                history[f"tensor {name}"] = value
            elif isinstance(value, torch.Size):
                history[f"shape {name}"] = torch.tensor(value)
            elif value is None:
                history[f"none {name}"] = torch.tensor(0)
            else:
                history[f"integer {name}"] = torch.tensor(operator.index(value))
        return history

    def restore(self, done: int, history: dict[str, Tensor]) -> None:
        super().restore(done, history)
        for key, tensor in history.items():
            if key == "generator":
                continue
            kind, path = key.split(" ")
            name, _, index = path.partition(".")
            value = _RESTORERS[kind](tensor)
            if index:
                getattr(self._scheduler, name)[int(index)] = value
            else:
                setattr(self._scheduler, name, value)


_RESTORERS: dict[str, Callable[[Tensor], object]] = {
    "tensor": lambda tensor: tensor if tensor.dim() else tensor.cpu(),  # timesteps and sigmas live on the CPU
    "shape": lambda tensor: torch.Size(tensor.tolist()),
    "none": lambda _: None,
    "integer": int,
}


class Euler(Sampler):
    def _plan(self, request: ResolvedRequest) -> None:
        scale = self._config.num_train_timesteps
        even = np.linspace(1, 0, request.num_inference_steps + 1)[:-1]
        timesteps = np.array(request.timesteps) if request.timesteps else scale * warp(even, request.flow_shift)
        self.timesteps, self.sigmas = torch.tensor(timesteps, dtype=torch.float32), [*(timesteps / scale).tolist(), 0]

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        return latents.add(velocity, alpha=self.sigmas[index + 1] - self.sigmas[index])


class Renoise(Euler):
    """Predicts the clean latents, and noises them afresh to the next timestep."""

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        clean, following = latents.add(velocity, alpha=-self.sigmas[index]), self.sigmas[index + 1]
        return clean.lerp(self.noise().to(clean.device), following) if following else clean


class Dmd(Euler):
    """Ancestral at high noise, and Euler's below that."""

    def _plan(self, request: ResolvedRequest) -> None:
        scale = self._config.num_train_timesteps
        sigmas = warp(np.linspace(1, 1 / scale, request.num_inference_steps + 1)[:-1], request.flow_shift)
        sigmas[0] -= 1e-6
        self.timesteps, self.sigmas = torch.tensor(scale * sigmas).long(), [*sigmas.astype(np.float32).tolist(), 0]

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        sigma, following = self.sigmas[index : index + 2]
        if sigma < self._config.high_noise_threshold:
            return super().step(index, velocity, latents)
        kept = (1 - sigma) * following / (sigma * (1 - following))  # of the noise that the latents already hold
        noise = kept * (latents + (1 - sigma) * velocity) + math.sqrt(1 - kept**2) * self.noise().to(latents.device)
        return (1 - following) * (latents - sigma * velocity) + following * noise


def _models_own(config: SchedulerConfig, request: ResolvedRequest, shape: tuple[int, ...]) -> Sampler:
    if config.sampler == "scheduler":
        return SavedScheduler(config, request, shape)
    return (Dmd if config.distilled else UniPC)(config, request, shape)


SAMPLERS: dict[str, Callable[[SchedulerConfig, ResolvedRequest, tuple[int, ...]], Sampler]] = {
    "unipc": UniPC,
    "euler": Euler,
    "renoise": Renoise,
    "dmd": Dmd,
    "scheduler": _models_own,
}
