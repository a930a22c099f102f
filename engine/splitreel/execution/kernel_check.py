"""Runs the loaded model on a small input at start-up, and compares each kernel with its reference kernel.

That covers exactly the widths and dtypes that requests will use, and compiles them before the first one.
"""

from dataclasses import replace
from functools import partial

import torch

from splitreel.device.target import Target
from splitreel.distributed.expert_parallel import run_expert_parallel
from splitreel.distributed.process_group import ProcessGroup
from splitreel.errors import OptionError
from splitreel.execution.networks import Networks
from splitreel.layers.embeddings import grid_positions
from splitreel.layers.runtime import Runtime, Tokens
from splitreel.layers.sparse_attention import SparseAttention
from splitreel.models.config import TransformerConfig
from splitreel.models.transformer import predict
from splitreel.models.vae.decoder import Rows
from splitreel.planning.inventory import block_parts
from splitreel.sampling.presets import DENSITY
from splitreel_kernels.check import check_fp8_linear, checked

GRID = (2, 5, 7)  # tokens in time, height and width: two branches of these fill one tile and part of a second


@torch.inference_mode()
def check_kernels(networks: Networks, target: Target, expert_parallel: bool) -> None:
    """With `expert_parallel`, experts get their tokens laid out as from another rank."""
    run, draw = Runtime(checked(target.kernels)), partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if expert_parallel:
        run = replace(run, expert_parallel=partial(run_expert_parallel, ProcessGroup(target.device)))
    try:
        if networks.text is not None:  # so that whatever of it is streamed is pinned now
            networks.text.encode_branches(["a fox runs through snow"])
        for model in networks.transformers.values():
            texts = [draw(length, model.config.text_dim).to(target.device, target.dtype) for length in (7, 1)]
            sizes = [tokens * patch for tokens, patch in zip(GRID, model.config.patch_size, strict=True)]
            latents = draw(1, model.config.in_channels, *sizes).to(target.device)
            timestep = torch.tensor(500, device=target.device)
            run = replace(run, tokens=Tokens(model.lengths(texts, latents.shape)))
            predict(model, latents, timestep, model.prepare(texts, latents.shape, run), run, lambda: None)
            _check_long_attention(model.config, run, target)
        list(networks.vae(latents[..., :2, :2], run.kernels, lambda: None, Rows()))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a mismatch, or one of the many ways in which Triton fails to build a kernel
        cause = " ".join(str(error).split())[-400:]
        raise OptionError(f"the GPU kernels failed their check ({cause}): start with --kernels torch") from error


def check_fp8(configs: list[TransformerConfig], target: Target) -> None:
    """Checks the library's FP8 matmul at the shape of each dense matrix, on the stream that jobs will use."""
    parts = [pair for config in configs for layer in range(config.num_layers) for pair in block_parts(config, layer)]
    try:
        for shape in {shape for part, group in parts if group is None for shape in part.matrices}:
            check_fp8_linear(*shape, target.dtype, target.device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = " ".join(str(error).split())[-400:]
        raise OptionError(f"FP8 failed its check ({cause}): upgrade torch, or start without --quantize") from error


def _check_long_attention(config: TransformerConfig, run: Runtime, target: Target) -> None:
    """Uses enough tokens to get the kernels that a real video gets. Triton's slow interpreter gets two blocks."""
    grid = torch.Size([1, 1, 2, 64 if target.device.type == "cuda" else 1, 67])
    positions = grid_positions(grid, (1, 1, 1))
    shape = 3, 1, len(positions), 2, config.width // config.num_attention_heads
    query, key, value = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(target.device, target.dtype)
    run.kernels.attention(query, key, value)
    SparseAttention(positions, DENSITY, run.kernels, target.device)(query, key, value)
