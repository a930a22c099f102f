import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and share their cores with servers

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

TINY = {"num_attention_heads": 3, "attention_head_dim": 16, "ffn_dim": 72, "num_layers": 3, "text_dim": 24}
TINY_VAE = {"base_dim": 4, "num_res_blocks": 1}
TI2V_VAE = TINY_VAE | {"decoder_base_dim": 6, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
TI2V_VAE |= {"z_dim": 48, "in_channels": 12, "out_channels": 12, "latents_mean": [0.1] * 48, "latents_std": [0.7] * 48}
VARIANTS = {
    "wan2.1": {"transformer": TINY, "vae": TINY_VAE},
    "sharded": {"transformer": TINY | {"cross_attn_norm": False}, "vae": TINY_VAE, "shard_size": "20KB"},
    "deep": {"transformer": TINY | {"num_layers": 7}, "vae": TINY_VAE, "boundary_ratio": 0.875},
    "a14b": {"transformer": TINY, "vae": TINY_VAE, "boundary_ratio": 0.875},
    "ti2v": {"transformer": TINY | {"in_channels": 48, "out_channels": 48}, "vae": TI2V_VAE, "expand_timesteps": True},
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by the name of a Wan variant or of a sparse recipe. Tests must not edit it."""
    from splitreel.checkpoints.locate import DEMO
    from synthetic import DENSE_DEMO, FIXTURES, recipe, write_sparse, write_wan

    folders = {"demo": DEMO, "dense": DENSE_DEMO, "lingbot": FIXTURES / "lingbot/model"}

    def get(name):
        if name not in folders:
            folder = tmp_path_factory.mktemp("checkpoint") / name
            if name in VARIANTS:
                folders[name] = write_wan(folder, **VARIANTS[name])
            elif name.startswith("both "):
                moe = recipe(name.removeprefix("both "), 46, 19, [1])
                folders[name] = write_sparse(get(name.replace("both", "deep")), folder, moe)
            elif name.startswith("deep "):  # widths that leave the experts' slots unaligned
                moe = recipe(name.removeprefix("deep "), 46, 19, [0, 2, 3, 5, 6])
                folders[name] = write_sparse(get("deep"), folder, moe, "transformer_2")
            else:
                folders[name] = write_sparse(get("wan2.1"), folder, recipe(name, 48, 20, [0, 2]))
        return folders[name]

    return get


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    from splitreel_kernels.reference import TORCH
    from splitreel_kernels.triton import TRITON

    return TORCH if request.param == "torch" else TRITON


@pytest.fixture(params=["float32", "half"])
def dtype(request, device):
    """The interpreter's bfloat16 `tl.dot` is wrong, so float16 stands in for it on a CPU."""
    return torch.float32 if request.param == "float32" else torch.bfloat16 if device == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    """cuDNN would run the oracle's float32 convolutions in TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
