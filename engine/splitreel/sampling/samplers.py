"""Defines the samplers, which move the latents along a predicted velocity. Each job gets a new sampler."""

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


def shift_sigmas(sigmas: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def _diffusers_scheduler(name: str, settings: dict[str, Any], steps: int, **schedule: Any) -> Any:
    """Builds a scheduler that is ready for its first step, as `WanPipeline` does."""
    import diffusers

    try:
        scheduler = getattr(diffusers, name).from_config(settings)
        scheduler.set_timesteps(steps, **schedule)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise CheckpointError(f"diffusers cannot run {name} with the model's scheduler_config.json: {error}") from error
    scheduler.set_begin_index(0)
    return scheduler


class Sampler(ABC):
    """Holds one job's timesteps and random generator. A subclass plans the timesteps and takes the steps."""

    timesteps: Tensor  # on the CPU
    sigmas: list[float]  # There is one more sigma than timesteps, and the last is 0.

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
        """Draws noise on the CPU. The first draw is the starting latents, as in diffusers."""
        return torch.randn(self._shape, generator=self._generator, dtype=torch.float32)

    @abstractmethod
    def _plan(self, request: ResolvedRequest) -> None: ...

    @abstractmethod
    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor: ...

    def history(self) -> dict[str, Tensor]:
        """Returns what a resumed job needs besides the latents."""
        return {"generator": self._generator.get_state()}

    def restore(self, history: dict[str, Tensor]) -> None:
        self._generator.set_state(history["generator"].cpu())


class DiffusersSampler(Sampler):
    """Steps with a scheduler of diffusers.

    Schedulers have no interface for saving their state, so this class reads and sets their attributes. That is one
    reason why pyproject.toml has an upper bound on diffusers' version.
    """

    @abstractmethod
    def _build_scheduler(self, request: ResolvedRequest) -> Any: ...

    def _plan(self, request: ResolvedRequest) -> None:
        self._scheduler = scheduler = self._build_scheduler(request)
        self.timesteps, self.sigmas = scheduler.timesteps, scheduler.sigmas.tolist()
        draws_noise = "generator" in inspect.signature(scheduler.step).parameters
        self._step_options = {"generator": self._generator} if draws_noise else {}
        self._initial = self._attributes()

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        timestep = self.timesteps[index]
        moved: Tensor = self._scheduler.step(velocity, timestep, latents, return_dict=False, **self._step_options)[0]
        return moved

    def _attributes(self) -> dict[str, Any]:
        """Returns the scheduler's attributes. An item of a list is named NAME.INDEX."""
        attributes: dict[str, Any] = {}
        for name, value in vars(self._scheduler).items():
            if isinstance(value, list):
                attributes |= {f"{name}.{index}": item for index, item in enumerate(value)}
            else:
                attributes[name] = value
        return attributes

    def history(self) -> dict[str, Tensor]:
        """Returns every attribute that the steps have replaced. Schedulers never alter a tensor in place."""
        history = super().history()
        for name, value in self._attributes().items():
            if name in self._initial and self._initial[name] is value:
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

    def restore(self, history: dict[str, Tensor]) -> None:
        super().restore(history)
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


class UniPC(DiffusersSampler):
    """Steps with UniPC, whichever scheduler the model was saved with."""

    def _build_scheduler(self, request: ResolvedRequest) -> Any:
        config, steps, sigmas = self._config, request.num_inference_steps, None
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        if config.class_name == UNIPC:
            settings = config.saved_settings()
        elif config.by_diffusers:  # The saved settings are another scheduler's.
            settings = flow | {"num_train_timesteps": config.num_train_timesteps}
        else:
            settings = config.saved_settings() | flow
            settings.pop("shift", None)  # The request's shift takes its place.
            sigmas = np.linspace(FLOW_UNIPC_FIRST_SIGMA, 0, steps + 1)[:-1]
        return _diffusers_scheduler(UNIPC, settings | {"flow_shift": request.flow_shift}, steps, sigmas=sigmas)


class SavedScheduler(DiffusersSampler):
    """Steps with the scheduler that the model was saved with. Heun's and the like take two timesteps for a step."""

    def _build_scheduler(self, request: ResolvedRequest) -> Any:
        name, settings = self._config.class_name, self._config.saved_settings()
        if request.flow_shift != self._config.saved_shift:
            if (setting := SHIFT_SETTINGS[name]) is None:
                raise RequestError(f"the model's {name} has no shift: leave flow_shift out", "flow_shift")
            settings[setting] = request.flow_shift
        return _diffusers_scheduler(name, settings, request.num_inference_steps)


class Euler(Sampler):
    """Takes Euler steps along the velocity, at evenly spaced and shifted sigmas or at the request's timesteps."""

    def _plan(self, request: ResolvedRequest) -> None:
        scale = self._config.num_train_timesteps
        even = np.linspace(1, 0, request.num_inference_steps + 1)[:-1]
        timesteps = np.array(request.timesteps) if request.timesteps else scale * shift_sigmas(even, request.flow_shift)
        self.timesteps, self.sigmas = torch.tensor(timesteps, dtype=torch.float32), [*(timesteps / scale).tolist(), 0]

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        return latents.add(velocity, alpha=self.sigmas[index + 1] - self.sigmas[index])


class Renoise(Euler):
    """Predicts the clean latents, and noises them afresh to the next timestep."""

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        clean, following = latents.add(velocity, alpha=-self.sigmas[index]), self.sigmas[index + 1]
        return clean.lerp(self.noise().to(clean.device), following) if following else clean


class Dmd(Euler):
    """The sampler of DMD-distilled models. It takes ancestral steps at high noise, and Euler steps below that."""

    def _plan(self, request: ResolvedRequest) -> None:
        scale = self._config.num_train_timesteps
        sigmas = shift_sigmas(np.linspace(1, 1 / scale, request.num_inference_steps + 1)[:-1], request.flow_shift)
        sigmas[0] -= 1e-6
        self.timesteps, self.sigmas = torch.tensor(scale * sigmas).long(), [*sigmas.astype(np.float32).tolist(), 0]

    def step(self, index: int, velocity: Tensor, latents: Tensor) -> Tensor:
        sigma, following = self.sigmas[index : index + 2]
        if sigma < self._config.high_noise_threshold:
            return super().step(index, velocity, latents)
        kept = (1 - sigma) * following / (sigma * (1 - following))  # the fraction of the present noise that stays
        noise = kept * (latents + (1 - sigma) * velocity) + math.sqrt(1 - kept**2) * self.noise().to(latents.device)
        return (1 - following) * (latents - sigma * velocity) + following * noise


def _sampler_for_saved_scheduler(config: SchedulerConfig, request: ResolvedRequest, shape: tuple[int, ...]) -> Sampler:
    if config.sampler == "scheduler":
        return SavedScheduler(config, request, shape)
    return (Dmd if config.distilled else UniPC)(config, request, shape)


SAMPLERS: dict[str, Callable[[SchedulerConfig, ResolvedRequest, tuple[int, ...]], Sampler]] = {
    "unipc": UniPC,
    "euler": Euler,
    "renoise": Renoise,
    "dmd": Dmd,
    "scheduler": _sampler_for_saved_scheduler,
}
