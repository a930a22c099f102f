"""One step of a loaded engine's transformer, on random inputs. The engine has no public call for this."""

import torch

from splitreel import VideoRequest
from splitreel.layers.embeddings import grid_positions
from splitreel.layers.runtime import Runtime, Tokens
from splitreel.layers.sparse_attention import SparseAttention
from splitreel.models.transformer import predict
from splitreel.sampling.presets import DENSITY

TEXT_TOKENS = (41, 126)  # of the prompt and the negative prompt
# For each kind of step, the engine's `quantize` option and the density of its attention.
STEP_KINDS = {"exact": (None, None), "FP8": ("fp8", None), f"FP8 at density {DENSITY}": ("fp8", DENSITY)}


def transformer_of(engine):
    return engine.networks.transformers["transformer"]


@torch.inference_mode()
def prepare_step(engine, video, density=None, branches=(0, 1)):
    """Does the once-a-job work, and returns a function that computes the velocities of these guidance branches."""
    network, target = transformer_of(engine), engine.target
    shape = torch.Size(engine.checkpoint.latent_shape(engine.card.resolve(VideoRequest(prompt="any", **video))))
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(shape, generator=generator).to(target.device)
    both_texts = [torch.randn(tokens, network.config.text_dim, generator=generator) for tokens in TEXT_TOKENS]
    texts = [both_texts[branch].to(target.device, target.dtype) for branch in branches]

    sparse = None
    if density is not None:
        positions = grid_positions(shape, network.config.patch_size)
        sparse = SparseAttention(positions, density, target.kernels, target.device)
    runtime = Runtime(target.kernels, Tokens(network.lengths(texts, shape)), sparse_attention=sparse)
    contexts, timestep = network.prepare(texts, shape, runtime), torch.tensor(500, device=target.device)

    @torch.inference_mode()
    def step():
        return predict(network, latents, timestep, contexts, runtime, lambda: None)

    return step
