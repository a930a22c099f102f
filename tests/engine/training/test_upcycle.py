import json

import pytest
import torch
from safetensors.torch import load_file

from compare import error
from splitreel import Engine, OptionError, VideoRequest
from splitreel.checkpoints import writing
from splitreel.models.wan.config import WanConfig
from splitreel.training import upcycle as upcycling
from splitreel.training.options import UpcycleOptions
from splitreel.training.recipes import sparse_config
from splitreel.training.upcycle import upcycle
from synthetic import WAN_1_3B, WAN_14B

SMALL = VideoRequest(prompt="a red circle", width=32, height=32, num_frames=5, num_inference_steps=4, seed=3)
WEIGHTS = "diffusion_pytorch_model.safetensors"


def test_a_top_k_model_that_drops_nothing_is_the_dense_one(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 50_000)
    options = UpcycleOptions(recipe="top-k", transformer="both", layers="all", capacity_factor=0)
    high, low = upcycle(str(checkpoint("a14b")), out := tmp_path / "new/sparse", options)
    sparse, dense = (Engine.load(model, device="cpu").generate(SMALL) for model in (out, checkpoint("a14b")))
    assert error(sparse.latents, dense.latents) < 1e-5 and len(sparse.stats["expert_loads"]) == 6
    shards = list(out.glob("transformer_2/*.safetensors"))
    assert len(shards) > 2 and low.total == sum(
        tensor.numel() for path in shards for tensor in load_file(path).values()
    )
    assert high.active - high.dense == 3 * (2 * 48 * 72 + 72 + 48 + 8 * 49)  # a second FFN, and the router
    assert json.loads((out / "model_index.json").read_text())["transformer"] == [
        "splitreel",
        "SplitMoETransformer3DModel",
    ]


@pytest.mark.parametrize("recipe", ["channel-split", "role-split"])
def test_experts_are_made_of_the_dense_neurons_and_the_card_comes_along(checkpoint, tmp_path, recipe):
    (result,) = upcycle(str(checkpoint("dense")), tmp_path, UpcycleOptions(recipe=recipe, layers="1"))
    dense, sparse = (load_file(model / "transformer" / WEIGHTS) for model in (checkpoint("dense"), tmp_path))
    up, down = dense["blocks.1.ffn.net.0.proj.weight"], dense["blocks.1.ffn.net.2.weight"]
    strongest = torch.cat([up, down.T], 1).double().norm(dim=1).topk(result.moe.shared_width).indices
    assert torch.equal(sparse["blocks.1.ffn.shared.up.weight"], up[strongest])
    for group in result.moe.groups:
        ups, downs = (sparse[f"blocks.1.ffn.groups.{group.name}.{part}.weight"] for part in ("up", "down"))
        neurons = torch.cdist(ups.float(), up[None, :, slice(*group.reads)].float()).argmin(-1)
        assert error(ups, up[neurons][..., slice(*group.reads)]) < 0.02 and not torch.isin(neurons, strongest).any()
        assert error(downs.mT, down.T[neurons][..., slice(*group.writes)]) < 0.02
        assert len(ups.unique(dim=0)) == group.experts and all(len(set(row)) == group.width for row in neurons.tolist())
    assert abs(result.active / result.dense - 1) < 0.03
    entry = json.loads((tmp_path / "transformer/config.json").read_text())["moe"]
    assert (entry["format"], entry["recipe"]) == (2, recipe)
    assert Engine.load(tmp_path, device="cpu").card.defaults.guidance_scale == 2


@pytest.mark.parametrize("model", [WAN_1_3B, WAN_14B])
@pytest.mark.parametrize(
    "options", [{"recipe": "channel-split"}, {"recipe": "role-split", "top_k": "1;3"}, {"recipe": "role-split"}]
)
def test_defaults_keep_a_real_layers_work_near_the_dense_one(model, options):
    config = WanConfig(**model)
    moe = sparse_config(config, UpcycleOptions(**options))
    active = moe.shared_width + sum(group.top_k * group.width * group.inputs / config.width for group in moe.groups)
    assert abs(active / config.ffn_dim - 1) < 0.05
    assert moe.layers == tuple(range(16, 35, 2) if model is WAN_14B else range(12, 26, 2))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("top-k", {}, "sparse already"),
        ("wan2.1", {"transformer": "low"}, "this has one"),
        ("wan2.1", {"layers": "1,3"}, "'3' is not a layer from 0 to 2"),
        ("wan2.1", {"layers": "2-1"}, "not a layer"),
        ("wan2.1", {"experts": "2,3"}, "one for each group"),
        ("wan2.1", {"experts": 2, "top_k": 3}, "more than the 2 experts"),
        ("wan2.1", {"top_k": 1}, "could never learn"),
        ("wan2.1", {"expert_width": 73}, "72 neurons"),
        ("wan2.1", {"split_ratio": 0.3}, "is for channel-split"),
    ],
)
def test_a_wrong_option_is_named(checkpoint, tmp_path, model, options, cause):
    with pytest.raises(OptionError, match=cause):
        upcycle(str(checkpoint(model)), tmp_path / "out", UpcycleOptions(recipe="top-k", **options))


def test_top_k_with_a_shared_expert_is_the_dense_model_too(checkpoint, tmp_path):
    upcycle(str(checkpoint("wan2.1")), tmp_path, UpcycleOptions(recipe="top-k", shared_width=20, capacity_factor=0))
    sparse, dense = (Engine.load(model, device="cpu").generate(SMALL) for model in (tmp_path, checkpoint("wan2.1")))
    assert error(sparse.latents, dense.latents) < 1e-5


def test_a_folder_is_never_overwritten_or_left_half_written(checkpoint, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "mine.txt").write_text("precious")
    with pytest.raises(OptionError, match="never overwritten"):
        upcycle(str(checkpoint("wan2.1")), tmp_path, UpcycleOptions(recipe="top-k"))
    monkeypatch.setattr(upcycling, "_stack", fail)
    with pytest.raises(KeyboardInterrupt):
        upcycle(str(checkpoint("wan2.1")), tmp_path / "out", UpcycleOptions(recipe="top-k"))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
