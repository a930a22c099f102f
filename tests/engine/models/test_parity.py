"""diffusers' `WanPipeline` is the oracle."""

import json

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from safetensors.torch import load_file

import oracle
from compare import error, load_pipeline, run_pipeline
from shapes import psnr
from splitreel import Engine, VideoRequest
from splitreel.layers.embeddings import fold_padding
from splitreel.layers.runtime import Runtime
from splitreel.models.transformer import predict
from splitreel.models.vae.decoder import Rows
from splitreel.models.wan.config import Umt5Config, WanConfig
from splitreel.models.wan.transformer import WanTransformer
from synthetic import WAN_1_3B, WAN_5B, WAN_14B, write_wan

SMALL = {"prompt": "a red circle moving left", "width": 96, "height": 64, "num_frames": 13, "num_inference_steps": 6}


def assert_same_video(video, pipeline):
    latents, frames = run_pipeline(pipeline, video.request)
    assert error(video.latents, latents) < 1e-4
    assert video.frames.shape == frames.shape and frames.std() > 5
    assert np.abs(video.frames - frames).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wan2.1", "sharded", "a14b", "ti2v", "dense"])
def test_float32_gives_diffusers_video(checkpoint, device, variant):
    settings = {"prompt": "a blue square moving up"} if variant == "demo" else SMALL
    video = Engine.load(checkpoint(variant), device=device, dtype="float32").generate(VideoRequest(**settings, seed=5))
    assert_same_video(video, load_pipeline(checkpoint(variant), device=device))


@pytest.fixture(scope="module")
def a14b(checkpoint):
    return Engine.load(checkpoint("a14b"), device="cpu"), load_pipeline(checkpoint("a14b"))


@pytest.mark.parametrize(
    "changes",
    [
        {"guidance_scale": 4, "guidance_scale_2": 2},
        {"guidance_scale": 4, "guidance_scale_2": 1},
        {"guidance_scale": 4, "guidance_scale_2": 0.5},
        {"guidance_scale": 1},
        {"guidance_scale": 0.5, "guidance_scale_2": 3},
        {"flow_shift": 12, "negative_prompt": ""},
        {"num_frames": 1, "num_inference_steps": 1, "width": 16, "height": 48},
        {"seed": 2**63 - 1, "prompt": "  a  “Red” &amp;amp; blue\r\n狐 🦊 ｃｉｒｃｌｅ "},
        {"prompt": "red " * 492},
        {"prompt": "red " * 500},
        {"prompt": "red blue " * 300, "truncate_prompt": True},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_each_setting_means_what_it_means_in_diffusers(a14b, changes):
    engine, pipeline = a14b
    assert_same_video(engine.generate(VideoRequest(**SMALL | {"num_frames": 5, "seed": 1} | changes)), pipeline)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wan2.1", "a14b", "ti2v", "dense"])
def test_bfloat16_strays_no_further_than_diffusers(checkpoint, device, variant):
    settings = {"prompt": "a blue square moving up", "num_frames": 33} if variant == "demo" else SMALL
    engine = Engine.load(checkpoint(variant), device=device, dtype="bfloat16")
    exact, rounded = (load_pipeline(checkpoint(variant), dtype, device) for dtype in (torch.float32, torch.bfloat16))
    ours = theirs = 0
    for seed in range(2):
        video = engine.generate(VideoRequest(**settings, seed=seed))
        expected, _ = run_pipeline(exact, video.request, decode=False)
        ours += error(video.latents, expected)
        theirs += error(run_pipeline(rounded, video.request, decode=False)[0], expected)
    assert 0 < ours <= 1.5 * theirs


@pytest.mark.gpu
def test_a_bfloat16_decode_stays_40_db_from_float32(device):
    exact, rounded = (Engine.load(device=device, dtype=dtype) for dtype in ("float32", "bfloat16"))
    video = exact.generate(VideoRequest(prompt="a green triangle moving down", seed=0))
    with torch.inference_mode():
        pixels = torch.cat(
            list(rounded.networks.vae(video.latents.to(device), rounded.target.kernels, lambda: None, Rows()))
        )
    assert psnr((pixels.float().clamp(-1, 1).cpu().numpy() + 1) * 127.5, video.frames) > 40


def test_a_vae_wide_enough_for_winograd_matches(tmp_path):
    transformer = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 1, "text_dim": 8}
    engine = Engine.load(write_wan(tmp_path, transformer, {"base_dim": 64, "dim_mult": [1, 1, 1, 1]}), device="cpu")
    vae, latents = AutoencoderKLWan.from_pretrained(tmp_path / "vae"), torch.randn(1, 16, 4, 5, 2)
    mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    with torch.inference_mode():
        pixels = torch.cat(list(engine.networks.vae(latents, engine.target.kernels, lambda: None, Rows())))
        assert error(pixels.clamp(-1, 1), vae.decode(latents * std + mean).sample[0].movedim(0, -1)) < 2e-5


class OracleFeedForward(torch.nn.Module):
    def __init__(self, tensors, moe, budget):
        super().__init__()
        self.forward = lambda x: torch.from_numpy(oracle.layer(x[0], tensors, moe, budget)).to(x)[None]


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [1, 0.6])
@pytest.mark.parametrize("recipe", ["channel-split", "role-split", "top-k"])
def test_a_sparse_checkpoint_is_diffusers_with_the_oracle_for_a_layer(checkpoint, device, recipe, budget):
    folder = checkpoint(recipe) / "transformer"
    moe = json.loads((folder / "config.json").read_text())["moe"]
    tensors = load_file(folder / "diffusion_pytorch_model.safetensors")
    pipeline = load_pipeline(checkpoint("wan2.1"), device=device)
    for layer in moe["layers"]:
        own = {key.split(".ffn.")[1]: value for key, value in tensors.items() if key.startswith(f"blocks.{layer}.ffn.")}
        pipeline.transformer.blocks[layer].ffn = OracleFeedForward(own, moe, budget)

    request = VideoRequest(**SMALL | {"num_frames": 5, "num_inference_steps": 3}, seed=2, expert_budget=budget)
    video = Engine.load(checkpoint(recipe), device=device, dtype="float32").generate(request)
    assert_same_video(video, pipeline)
    top_k = {group["name"]: group["top_k"] for group in moe["groups"]}
    assert len(video.stats["expert_loads"]) == 2 * len(top_k)
    for load in video.stats["expert_loads"]:  # 48 tokens, 2 branches, 3 steps
        assert sum(load["tokens"]) + load["dropped"] == 48 * 2 * 3 * top_k[load["group"]]


@pytest.mark.parametrize("config", [WAN_1_3B, WAN_5B, WAN_14B])
def test_the_real_configurations_have_diffusers_keys_and_shapes(config):
    with torch.device("meta"):
        ours, theirs = WanTransformer(WanConfig(**config)), WanTransformer3DModel(**config)
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in theirs.state_dict().items()}


def test_the_unfused_model_has_diffusers_gradients_with_a_timestep_for_each_sample(checkpoint):
    theirs = WanTransformer3DModel.from_pretrained(checkpoint("wan2.1") / "transformer")
    ours = WanTransformer(WanConfig(**theirs.config))
    ours.load_state_dict(theirs.state_dict())
    latents, timesteps, texts = torch.randn(2, 16, 2, 4, 6), torch.tensor([900, 30]), torch.randn(2, 7, 24)
    contexts = ours.prepare(list(texts), latents.shape, Runtime())
    predict(ours, latents, timesteps, contexts, Runtime(), lambda: None).square().sum().backward()
    theirs(latents, timesteps, torch.nn.functional.pad(texts, (0, 0, 0, 505))).sample.square().sum().backward()
    for name, parameter in ours.named_parameters():
        assert error(parameter.grad, theirs.get_parameter(name).grad) < 2e-3, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folded_padding_weighs_as_much_as_the_real_padding(dtype):
    for length in range(1, 513):
        padded, bias = fold_padding([torch.ones(length, 1, dtype=dtype)], 512)
        weights = torch.ones(512) if bias is None else bias.flatten().double().exp()
        assert padded.sum(dtype=torch.float32) == weights[:length].sum() == length
        assert weights[length:].sum().item() == pytest.approx(512 - length, rel=2e-4)


@pytest.mark.parametrize(
    "text", ["“a”  ‘b’", "a &amp;amp; b &lt;c&gt;", "Ã©tÃ©", "狐，\u3000雪 🦊", "\ufeffa\r\n\tb\xa0"]
)
def test_prompts_are_cleaned_as_the_makers_clean_them(text):
    assert Umt5Config().clean(text) == prompt_clean(text) != text
