"""Encodes clips into latents and captions into embeddings, once, and keeps them in the cache folder."""

import hashlib
import random
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.fingerprint import digest_tensors
from splitreel.checkpoints.loader import Component
from splitreel.errors import DataError
from splitreel.files import content_digest
from splitreel.media import Frames
from splitreel.media.clips import read_windows
from splitreel.models.vae.decoder import whole_vae
from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest
from splitreel.training.captions import Clip
from splitreel.training.checked import read_checked, save_checked

VERSION = 2  # Raise it whenever the same clip or caption would give another cached file.
NAMED_FAILURES = 5
Source = TypeVar("Source")


class Example(NamedTuple):
    """Names the cache files of one window of a clip, and of the clip's caption."""

    latents: Path
    text: Path
    length: int  # in latent frames; a batch has one length


class Dataset(NamedTuple):
    """Lists the examples of each clip, and names the cache file of the empty caption."""

    clips: list[list[Example]]  # Copies of one file count as one clip, so that validation holds them all out.
    no_caption: Path

    def split(self, held_out: int) -> tuple[list[Example], list[Example]]:
        """Gives the examples for training and for validation. All the windows of a clip go to one side."""
        clips = list(self.clips)
        random.Random(0).shuffle(clips)  # The run's seed plays no part, so that runs can be compared.
        return list(chain.from_iterable(clips[held_out:])), list(chain.from_iterable(clips[:held_out]))


def read_cached(path: Path) -> Tensor:
    try:
        (tensor,) = read_checked(path, ["encoded"])
    except DataError as error:
        raise DataError(f"{error}; run the same command again, which makes this cache file anew") from error
    return tensor


def encode_dataset(
    clips: list[Clip], checkpoint: Checkpoint, size: ResolvedRequest, folder: Path, accelerator: Accelerator
) -> Dataset:
    """Fills the cache `folder`, with the processes sharing the work. A file's name is a hash of all that decides it."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    device = accelerator.device
    vae_key = _digest_encoder(checkpoint, "vae"), size.width, size.height, size.num_frames, size.fps
    text_key = _digest_encoder(checkpoint, "text_encoder"), content_digest(checkpoint.tokenizer.path), device.type

    def cache_file(*inputs: object) -> Path:
        return folder / f"{hashlib.sha256(repr((VERSION, inputs)).encode()).hexdigest()[:40]}.safetensors"

    def my_share(sources: dict[Path, Source]) -> list[tuple[Path, Source]]:
        return list(sources.items())[accelerator.process_index :: accelerator.num_processes]

    texts = {caption: cache_file(text_key, caption) for caption in ("", *(clip.caption for clip in clips))}
    indexes = {clip.path: cache_file(vae_key, content_digest(clip.path)) for clip in clips}
    _encode_clips(my_share({index: path for path, index in indexes.items()}), checkpoint, size, device)
    _encode_captions(my_share({file: text for text, file in texts.items()}), checkpoint, device)
    accelerator.wait_for_everyone()

    examples: dict[Path, list[Example]] = {}
    for clip in clips:
        index = indexes[clip.path]
        windows = [Example(file, texts[clip.caption], length) for file, length in _windows(index)]
        examples.setdefault(index, []).extend(windows)
    return Dataset(list(examples.values()), texts[""])


def _digest_encoder(checkpoint: Checkpoint, component: str) -> list[str]:
    config = checkpoint.location.folder / component / "config.json"
    return [content_digest(config), *map(digest_tensors, checkpoint.weight_files(component))]


def _window_file(index: Path, number: int) -> Path:
    return index.with_stem(f"{index.stem}-{number}")


def _windows(index: Path) -> list[tuple[Path, int]]:
    """Gives each window's file and length. A clip's index file lists the lengths, and is written after the windows."""
    return [(_window_file(index, number), length) for number, length in enumerate(read_cached(index).tolist())]


def _is_intact(file: Path) -> bool:
    try:
        read_cached(file)
    except DataError:
        return False
    return True


def _encode_clips(
    clips: list[tuple[Path, Path]], checkpoint: Checkpoint, size: ResolvedRequest, device: torch.device
) -> None:
    def is_cached(index: Path) -> bool:
        return _is_intact(index) and all(_is_intact(file) for file, _ in _windows(index))

    missing = [(index, path) for index, path in clips if not is_cached(index)]
    if not missing:
        return
    encode, failures = _clip_encoder(checkpoint, device), []
    for index, path in tqdm(missing, "encoding clips", disable=None):
        lengths = []
        try:
            for number, frames in enumerate(read_windows(path, size, checkpoint.vae.temporal_scale)):
                latents = encode(frames)
                save_checked({"encoded": latents}, _window_file(index, number))
                lengths.append(latents.shape[1])
        except DataError as error:
            failures.append(str(error))
        else:
            save_checked({"encoded": torch.tensor(lengths)}, index)
    if failures:
        more = f" (and {len(failures) - NAMED_FAILURES} more)" if len(failures) > NAMED_FAILURES else ""
        raise DataError("; ".join(failures[:NAMED_FAILURES]) + more)


def _encode_captions(captions: list[tuple[Path, str]], checkpoint: Checkpoint, device: torch.device) -> None:
    missing = [(file, caption) for file, caption in captions if not _is_intact(file)]
    if not missing:
        return
    encode = _text_encoder(checkpoint, device)
    for file, caption in tqdm(missing, "encoding captions", disable=None):
        with torch.inference_mode():
            save_checked({"encoded": encode(caption).float().cpu()}, file)


def _clip_encoder(checkpoint: Checkpoint, device: torch.device) -> Callable[[Frames], Tensor]:
    component = Component(checkpoint, "vae", torch.float32, build=partial(whole_vae, checkpoint.vae))
    component.load(device)
    vae = component.module
    mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (vae.config.latents_mean, vae.config.latents_std))

    @torch.inference_mode()
    def encode(frames: Frames) -> Tensor:
        pixels = torch.from_numpy(frames).to(device).permute(3, 0, 1, 2)[None] / 127.5 - 1
        return (vae.encode(pixels).latent_dist.mode()[0].cpu() - mean) / std

    return encode


def _text_encoder(checkpoint: Checkpoint, device: torch.device) -> Callable[[str], Tensor]:
    """Loads the encoder as inference does: in the device's usual dtype, with the vocabulary left on the host."""
    config, dtype = checkpoint.text_encoder, getattr(torch, EngineOptions().dtype_on(device.type))
    component = Component(checkpoint, "text_encoder", dtype)
    encoder = component.text_encoder(device)
    component.load(device)
    return lambda caption: encoder.encode_branches([config.clean(caption)])[0]
