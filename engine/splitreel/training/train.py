"""Trains a model on a folder of clips, one transformer after the other, and writes a new checkpoint."""

import contextlib
import itertools
import json
import logging
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from splitreel.card import CardFile
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.writing import (
    PROTOTYPES,
    copy_checkpoint,
    new_folder,
    refuse_existing,
    save_tensors,
    write_weights,
)
from splitreel.device.host_memory import host_available
from splitreel.device.target import out_of_memory_as
from splitreel.errors import CheckpointError, DataError, GenerationError, OptionError, SplitreelError
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest
from splitreel.schema import read_json
from splitreel.training.batches import NoiseRange, Sample, derive_seed, training_batches
from splitreel.training.captions import Clip, find_clips
from splitreel.training.dataset import Dataset, encode_dataset, read_cached
from splitreel.training.memory import estimate_memory
from splitreel.training.monitor import Monitor
from splitreel.training.options import TrainOptions, chosen_transformers
from splitreel.training.recipes import SEMANTIC
from splitreel.training.run_folder import RunFolder
from splitreel.training.trainable import TrainableTransformer
from splitreel.training.trainer import Trainer
from splitreel.units import in_units

log = logging.getLogger(__name__)

MEMORY_ADVICE = "--gradient-checkpointing, --moe-only, a lower --micro-batch, smaller clips, or more GPUs"
RANK_TIMEOUT = timedelta(hours=12)  # The others wait while one process encodes clips or writes the checkpoint.
SIZE_OPTIONS = {"width", "height", "num_frames", "fps"}
MICRO_BATCH_TOKENS = 8192
# A run may be resumed with other values of these, since they change only rounding.
MAY_CHANGE = {"micro_batch", "gradient_checkpointing", "shard", "save_every", "cache_dir", "teacher", "revision"}
MAY_CHANGE |= {"encoding", "truncate_captions"}  # The captions that they give are compared instead.


class Interrupted(SplitreelError):
    """Says that a signal stopped the run, and that its last step is saved."""


def train(model: str, data: Path, out: Path, options: TrainOptions) -> None:
    """Under `accelerate launch`, every process calls this."""
    refuse_existing(out := Path(os.path.abspath(out)))  # noqa: PTH100 (a link keeps its name)
    run = TrainingRun(model, data, out, options)
    with out_of_memory_as(GenerationError(f"ran out of memory: try {MEMORY_ADVICE}", "out_of_memory")):
        run.train()


class TrainingRun:
    """Checks the options against the model and the clips, and then takes the run through its stages."""

    def __init__(self, model: str, data: Path, out: Path, options: TrainOptions) -> None:
        self._out, self._options, self._clips = out, options, find_clips(data, options.encoding)
        self._accelerator = accelerator = Accelerator(
            mixed_precision=_precision(), kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=RANK_TIMEOUT)]
        )
        if int(os.environ.get("WORLD_SIZE", 1)) != accelerator.num_processes:
            raise OptionError("several processes were launched and see no GPU: for CPUs, set ACCELERATE_USE_CPU=true")
        self._folder = RunFolder(out, accelerator)
        self._folder.check_format()
        if options.batch_size % accelerator.num_processes:
            raise OptionError(f"--batch-size must be a multiple of the {accelerator.num_processes} processes")
        self._check_held_out(len(self._clips))

        self._checkpoint = checkpoint = _open(model, options.revision)
        self._teacher = None if options.teacher is None else _open(options.teacher, None)
        if self._teacher is not None and _input_spaces(self._teacher) != _input_spaces(checkpoint):
            raise OptionError("the teacher must have the model's VAE, text encoder and number of transformers")
        self._names = chosen_transformers(list(checkpoint.transformers), options.transformer)
        if options.moe_only:
            self._names = [name for name in self._names if checkpoint.transformers[name].moe is not None]
            if not self._names:
                raise OptionError("--moe-only needs sparse layers, and there are none: upcycle the model first")
        groups = [
            group.name for name in self._names if (moe := checkpoint.transformers[name].moe) for group in moe.groups
        ]
        if SEMANTIC not in groups and (options.align_weight or options.pull_weight or options.push_weight):
            raise OptionError(f"prototypes guide a group named {SEMANTIC}, as role-split has, and this model has none")
        if not options.truncate_captions:
            _check_caption_lengths(self._clips, checkpoint)
        size = options.model_dump(include=SIZE_OPTIONS)
        self._size = checkpoint.card.resolve(VideoRequest(prompt="any", **size))
        self._tokens = checkpoint.trainable("transformer").video_tokens(checkpoint.latent_shape(self._size))
        micro_batch = options.micro_batch or max(1, MICRO_BATCH_TOKENS // self._tokens)
        self._micro_batch = min(micro_batch, options.batch_size // accelerator.num_processes)

    def train(self) -> None:
        shards = {name: self._decide_shards(name) for name in self._names}
        dataset = self._encode()
        with self._folder.claim(self._settings(dataset)):
            for name in self._names:
                if self._folder.finished(name).exists():
                    self._folder.finished_files(name)  # Damage is reported now, before more hours of training.
                else:
                    self._train_transformer(name, dataset, shards[name])
            self._write_checkpoint()
        self._folder.remove()

    def _check_held_out(self, clips: int) -> None:
        if self._options.validation_clips >= clips:
            raise OptionError(f"--validation-clips must leave some of the {clips} clips to train on")

    def _models(self, name: str) -> tuple[TrainableTransformer, TrainableTransformer | None]:
        transformer = TrainableTransformer(self._checkpoint, name)
        transformer.unfreeze(self._options.moe_only)
        return transformer, TrainableTransformer(self._teacher, name).requires_grad_(False) if self._teacher else None

    def _decide_shards(self, name: str) -> int:
        """Logs the memory that the transformer needs, refuses one that cannot fit, and gives its number of shards."""
        options, accelerator, device = self._options, self._accelerator, self._accelerator.device
        processes = accelerator.num_processes
        memory = estimate_memory(*self._models(name), self._micro_batch * self._tokens, options.gradient_checkpointing)
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_available() // processes
        free = int(accelerator.gather(torch.tensor([free], device=device)).min())
        shard = options.shard == "always" or (options.shard == "auto" and memory.total(1) > free)
        shards = processes if shard else 1
        if accelerator.is_main_process:
            log.info("%s needs %s; %s has %s free", name, memory.describe(shards), device, in_units(free))
        if memory.total(shards) - memory.activations // 2 > free:  # The activations are only an estimate.
            needed = in_units(memory.total(shards))
            raise OptionError(f"{name} needs {needed}, and {in_units(free)} is free: try {MEMORY_ADVICE}")
        return shards

    def _encode(self) -> Dataset:
        if self._accelerator.is_main_process:
            encoder, size = self._checkpoint.text_encoder, 2 if self._accelerator.device.type == "cuda" else 4
            log.info("encoding the captions first needs %s", in_units(size * encoder.depth * encoder.block_numbers()))
        cache = (self._options.cache_dir or user_cache_path("splitreel") / "encoded").expanduser()
        dataset = encode_dataset(self._clips, self._checkpoint, self._size, cache, self._accelerator)
        self._check_held_out(len(dataset.clips))  # Some files may have turned out to be copies.
        return dataset

    def _settings(self, dataset: Dataset) -> dict[str, Any]:
        """Gives everything that must be the same for a run to be resumed."""
        cache_files = [(each.latents.name, each.text.name) for clip in dataset.clips for each in clip]
        return self._options.model_dump(mode="json", exclude=MAY_CHANGE) | {
            "model": self._checkpoint.fingerprint,
            "teacher": self._teacher.fingerprint if self._teacher else None,
            "dataset": str(derive_seed(cache_files)),
        }

    def _trainer(self, name: str, dataset: Dataset, shards: int) -> Trainer:
        checkpoint, options, device = self._checkpoint, self._options, self._accelerator.device
        transformer, teacher = self._models(name)
        if options.gradient_checkpointing:
            transformer.enable_gradient_checkpointing()
        for each in filter(None, (transformer, teacher)):
            each.load(device, init_device_mesh(device.type, (shards,)) if shards > 1 else None)
        boundary = (checkpoint.boundary or 0) / checkpoint.scheduler.num_train_timesteps
        low, high = (boundary, 1.0) if name == "transformer" else (0.0, boundary)
        noise = NoiseRange(low, high, self._size.flow_shift)
        no_caption = read_cached(dataset.no_caption)
        trainer = Trainer(transformer, teacher, noise, no_caption, options, self._micro_batch, self._accelerator)
        if trainer.router_losses.prototypes and (path := checkpoint.location.folder / name / PROTOTYPES).exists():
            try:
                trainer.router_losses.prototypes.load_state_dict(load_file(path))
            except (SafetensorError, RuntimeError) as error:  # torch raises the latter for other keys or shapes
                raise CheckpointError(f"{path} is damaged or another model's: delete it for new prototypes") from error
        return trainer

    def _train_transformer(self, name: str, dataset: Dataset, shards: int) -> None:
        options, accelerator, trainer = self._options, self._accelerator, self._trainer(name, dataset, shards)
        examples, held = dataset.split(options.validation_clips)
        # Each process validates the same number of samples, since FSDP's forward passes are collective.
        count = math.ceil(len(held) / accelerator.num_processes) * accelerator.num_processes
        validation = [Sample(held[index % len(held)], index) for index in range(count)]
        start = self._folder.restore(name, trainer.state(), shards)
        steps = itertools.islice(training_batches(examples, options.batch_size, options.seed), start, options.steps)

        with contextlib.ExitStack() as stack:
            stop, monitor = stack.enter_context(_stop_on_signal()), None
            if accelerator.is_main_process:
                doing = f"resuming after step {start}" if start else "starting"
                log.info("%s: %s; curves in %s", name, doing, self._folder.logs)
                monitor = Monitor(self._folder.logs / name, start, options.steps, trainer.settings["router_warmup"])
                stack.callback(monitor.close)
            for done, samples in enumerate(steps, start + 1):
                began = time.perf_counter()
                metrics, routing = trainer.step(done - 1, samples)
                if monitor:
                    monitor.step(done, metrics | {"step_seconds": time.perf_counter() - began}, routing)
                stopping = accelerator.reduce(torch.tensor(int(stop.is_set()), device=accelerator.device), "sum").item()
                due = done % options.save_every == 0 or done == options.steps
                if due and validation:
                    loss = trainer.validate(validation)
                    if monitor:
                        monitor.validated(done, loss)
                if due or stopping:
                    if monitor:
                        monitor.saving(done)
                    self._folder.save(name, done, trainer.state(), shards)
                if stopping:
                    raise Interrupted(f"stopped after step {done}, which is saved: the same command goes on from there")
        self._write_finished(name, trainer)

    def _write_finished(self, name: str, trainer: Trainer) -> None:
        if self._accelerator.is_main_process:
            with self._folder.finishing(name) as folder:
                write_weights(folder, trainer.transformer.weights())
                if prototypes := trainer.router_losses.prototypes.state_dict():
                    save_tensors(prototypes, folder / PROTOTYPES)
        else:
            for _ in trainer.transformer.weights():  # Gathering a sharded weight needs every process.
                pass
        self._accelerator.wait_for_everyone()

    def _write_checkpoint(self) -> None:
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            with new_folder(self._out) as folder:
                copy_checkpoint(self._checkpoint, folder, rewritten=self._names)
                for name in self._names:
                    for path in self._folder.finished_files(name):
                        shutil.copy(path, folder / name)
                self._update_card(folder / "splitreel.json")
                if self._folder.logs.exists():
                    shutil.copytree(self._folder.logs, folder / "logs")
            log.info("wrote %s", self._out)

    def _update_card(self, path: Path) -> None:
        """Makes the trained size the default, and drops the limits that training may have lifted."""
        card = (read_json(path, CardFile) if path.exists() else CardFile()).model_dump(exclude_unset=True)
        card["defaults"] = card.get("defaults", {}) | self._options.model_dump(include=SIZE_OPTIONS, exclude_none=True)
        for limit in ("prompt_words", "draws_only_at"):
            card.get("limits", {}).pop(limit, None)
        path.write_text(json.dumps(card, indent=2) + "\n")


def _precision() -> str:
    """Chooses bfloat16 matmuls on a GPU that has them. The weights are always float32."""
    return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False) else "no"


def _open(model: str, revision: str | None) -> Checkpoint:
    options = EngineOptions(model=model, revision=revision)
    checkpoint = Checkpoint.open(options)
    checkpoint.trainable("transformer")
    checkpoint.download_weights()
    return checkpoint


def _check_caption_lengths(clips: list[Clip], checkpoint: Checkpoint) -> None:
    encoder, count_tokens = checkpoint.text_encoder, checkpoint.tokenizer.count
    for path, caption in clips:
        if (count := count_tokens(encoder.clean(caption))) > encoder.MAX_TOKENS:
            lengths = f"is {count} tokens long and the text encoder reads {encoder.MAX_TOKENS}"
            raise DataError(f"the caption of {path} {lengths}: shorten it, or give --truncate-captions")


def _input_spaces(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Gives what a teacher must share with the model, to take the same inputs."""
    return checkpoint.boundary, checkpoint.vae.z_dim, checkpoint.vae.spatial_scale, checkpoint.text_encoder.width


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """Gives an event that Ctrl-C or SIGTERM sets, so that the step under way can end and be saved."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
