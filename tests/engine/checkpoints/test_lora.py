"""A LoRA in each spelling gives the latents of a checkpoint to which it was added by hand."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from compare import error
from hub import serve_hub
from splitreel import CheckpointError, Engine, OptionError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions, Lora

SMALL = VideoRequest(prompt="a red circle", width=32, height=32, num_frames=5, num_inference_steps=4, seed=3)
WEIGHTS = "diffusion_pytorch_model.safetensors"
MATRICES = {  # diffusers' name, and the makers'
    "blocks.0.attn1.to_q": "blocks.0.self_attn.q",
    "blocks.1.attn1.to_v": "blocks.1.self_attn.v",
    "blocks.1.attn1.to_out.0": "blocks.1.self_attn.o",
    "blocks.2.attn2.to_k": "blocks.2.cross_attn.k",
    "blocks.2.ffn.net.0.proj": "blocks.2.ffn.0",
    "blocks.2.ffn.net.2": "blocks.2.ffn.2",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_proj": "time_projection.1",
    "patch_embedding": "patch_embedding",
    "proj_out": "head.head",
}
DIFFERENCES = {
    "blocks.0.self_attn.q.diff_b": "blocks.0.attn1.to_q.bias",
    "blocks.0.self_attn.norm_k.diff": "blocks.0.attn1.norm_k.weight",
    "blocks.1.norm3.diff": "blocks.1.norm2.weight",
    "blocks.1.norm3.diff_b": "blocks.1.norm2.bias",
    "blocks.1.diff_m": "blocks.1.scale_shift_table",
    "blocks.2.modulation.diff": "blocks.2.scale_shift_table",
    "head.diff_m": "scale_shift_table",
    "patch_embedding.diff": "patch_embedding.weight",
}
SPELLINGS = {  # a module's name from its two, the matrices' names, and where alpha is
    "diffusers": (lambda ours, _: f"transformer.{ours}", "lora_A.weight", "lora_B.weight", None),
    "diffusers with metadata": (lambda ours, _: f"transformer.{ours}", "lora_A.weight", "lora_B.weight", "metadata"),
    "peft": (lambda ours, _: f"base_model.model.{ours}", "lora_A.weight", "lora_B.weight", "config"),
    "makers": (lambda _, theirs: theirs, "lora_A.default.weight", "lora_B.default.weight", None),
    "comfyui": (lambda _, theirs: f"diffusion_model.{theirs}", "lora_down.weight", "lora_up.weight", "key"),
    "kohya": (lambda _, theirs: f"lora_unet_{theirs.replace('.', '_')}", "lora_down.weight", "lora_up.weight", "key"),
}


def write_lora(folder, model, spelling, strength=1.0, component="transformer"):
    """Gives the file's path, and adds the LoRA to `model`'s own weights."""
    name_of, down_name, up_name, alpha_in = SPELLINGS[spelling]
    weights = {key: tensor.double() for key, tensor in load_file(model / component / WEIGHTS).items()}
    tensors, rank, alpha = {}, 4, 6 if alpha_in else 4
    for ours, theirs in MATRICES.items():
        weight, name = weights[f"{ours}.weight"], name_of(ours, theirs)
        down, up = torch.randn(rank, *weight.shape[1:]).div(8).half(), torch.randn(len(weight), rank).div(8).half()
        weight += strength * alpha / rank * (up.double() @ down.double().flatten(1)).view_as(weight)
        tensors |= {f"{name}.{down_name}": down, f"{name}.{up_name}": up}
        tensors |= {f"{name}.alpha": torch.tensor(alpha)} if alpha_in == "key" else {}
    for name, key in DIFFERENCES.items() if spelling == "comfyui" else ():
        tensors[f"diffusion_model.{name}"] = difference = torch.randn(weights[key].shape) / 8
        weights[key] += strength * difference
    save_file({key: tensor.float() for key, tensor in weights.items()}, folder / "merged")
    (folder / "merged").replace(model / component / WEIGHTS)
    path = folder / ("adapter_model.safetensors" if alpha_in == "config" else f"{component}.safetensors")
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": alpha, "transformer.r": rank})}
    save_file(tensors, path, metadata if alpha_in == "metadata" else None)
    if alpha_in == "config":
        (folder / "adapter_config.json").write_text(
            json.dumps(
                {
                    "lora_alpha": 1,
                    "alpha_pattern": {r"blocks\.\d\..*|linear_\d": alpha, "time_proj|patch_embedding|proj_out": alpha},
                }
            )
        )
    return path


def latents(model, **options):
    return Engine.load(model, device="cpu", **options).generate(SMALL).latents


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_latents_of_a_checkpoint_merged_by_hand(checkpoint, tmp_path, spelling):
    merged = shutil.copytree(checkpoint("wan2.1"), tmp_path / "merged-model")
    path = write_lora(tmp_path, merged, spelling, strength=0.7)
    result = latents(checkpoint("wan2.1"), lora=f"{path}:0.7")
    assert error(result, latents(merged)) < 1e-5 and error(result, latents(checkpoint("wan2.1"))) > 1e-2


@pytest.mark.gpu
def test_each_of_two_files_goes_to_its_own_transformer_streamed_too_and_no_file_changes(
    checkpoint, tmp_path, device, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, merged = checkpoint("deep"), shutil.copytree(checkpoint("deep"), tmp_path / "merged-model")
    high, low = write_lora(tmp_path, merged, "comfyui"), write_lora(tmp_path, merged, "kohya", -0.5, "transformer_2")
    files = {path: path.read_bytes() for path in (high, low, *model.rglob("*.safetensors"))}
    options = {
        "lora": [f"{high}:0.25@high", f"{low}@LOW:-.5", f"{high}:0.75@high"],
        "device": device,
        "dtype": "float32",
    }
    engine = Engine.load(model, **options)
    resident = engine.generate(SMALL)
    streamed = Engine.load(model, **options, memory_budget=engine.planner.smallest_budget(resident.request)).generate(
        SMALL
    )
    assert error(resident.latents, latents(merged)) < 1e-5
    assert streamed.stats["cache"]["misses"] and torch.equal(streamed.latents, resident.latents)
    assert all(path.read_bytes() == data for path, data in files.items()) and not list(tmp_path.glob("cache/*/*"))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blocks.9.self_attn.q.diff_b": (48,)}, "'blocks.9.self_attn.q.diff_b' matches nothing"),
        ({"blocks.0.cross_attn.k_img.lora_A.weight": (4, 48)}, "k_img.lora_A.weight' matches nothing"),
        ({"blocks.0.attn1.to_q.lora_magnitude_vector": (48,)}, "lora_magnitude_vector' matches nothing"),
        ({"transformer_2.blocks.0.attn1.to_q.diff_b": (48,)}, "matches nothing in the transformer"),
        ({"blocks.0.self_attn.q.lora_A.weight": (4, 48)}, "lacks the matrix"),
        ({"blocks.0.self_attn.q.alpha": ()}, "lacks the matrix"),
        ({"blocks.0.ffn.0.lora_A.weight": (4, 48), "blocks.0.ffn.0.lora_B.weight": (48, 4)}, r"\[48, 4\].*\[72, 48\]"),
        ({"blocks.0.ffn.0.diff": (48, 72)}, r"\[48, 72\].*\[72, 48\]"),
        ({"blocks.0.self_attn.norm_q.diff_b": (48,)}, "does not exist"),
        ({"blocks.0.self_attn.q.diff_b": (48,), "blocks.0.attn1.to_q.diff_b": (48,)}, "for the same tensor"),
        ({}, "holds no tensor"),
    ],
)
def test_a_key_that_cannot_be_applied_refuses_the_whole_file(checkpoint, tmp_path, tensors, cause):
    save_file({key: torch.ones(shape) for key, shape in tensors.items()}, tmp_path / "lora.safetensors")
    with pytest.raises(CheckpointError, match=cause):
        Engine.load(checkpoint("wan2.1"), lora=tmp_path / "lora.safetensors")


def test_a_file_must_be_aimed_on_two_transformers_and_changes_the_fingerprint(checkpoint, tmp_path):
    (path := tmp_path / "lora.safetensors").write_bytes(b"one")
    (tmp_path / "lora.pt").write_bytes(b"a pickle")

    def fingerprint(model, *loras):
        return Checkpoint.open(EngineOptions(model=checkpoint(model), lora=loras)).fingerprint

    for model, lora, cause in [("a14b", path, "add @high or @low"), ("wan2.1", f"{path}@low", "one transformer")]:
        with pytest.raises(OptionError, match=cause):
            fingerprint(model, lora)
    for name, cause in [("absent.safetensors", "there is no LoRA file"), ("lora.pt", "not a .safetensors")]:
        with pytest.raises(CheckpointError, match=cause):
            fingerprint("wan2.1", tmp_path / name)
    found = {fingerprint("a14b", *loras) for loras in ([], [f"{path}@low"], [f"{path}@high"], [f"{path}:2@high"])}
    path.write_bytes(b"two")
    assert len(found | {fingerprint("a14b", f"{path}@low")}) == 5


def test_a_file_on_the_hub_is_fetched_alone_and_pinned(checkpoint, tmp_path):
    (tmp_path / "repo/four steps").mkdir(parents=True)
    (tmp_path / "repo/four steps/high.safetensors").write_text("weights")
    (tmp_path / "repo/other.safetensors").write_text("not wanted")
    program = f"""
from splitreel.checkpoints.checkpoint import Checkpoint, EngineOptions
options = EngineOptions(model="{checkpoint("a14b")}", lora="maker/model/four steps/high.safetensors:0.5@high")
(lora,) = Checkpoint.open(Checkpoint.open(options).pinned(options)).loras
print(lora.pinned.file, lora.pinned.strength, lora.transformer, lora.path.read_text())
"""
    with serve_hub(tmp_path / "repo", tmp_path / "home") as hub:
        output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | hub.environment, text=True)
    (commit,) = hub.commits[hub.model]
    assert output.strip() == f"hf://maker/model@{commit}/four steps/high.safetensors 0.5 transformer weights"
    assert set(hub.fetched) == {"four steps/high.safetensors"}


@pytest.mark.parametrize("seed", range(30))
def test_the_option_is_read_as_it_was_written(seed):
    draw = random.Random(seed)
    file = draw.choice(["a.safetensors", "/x/y:z/a@b.safetensors", "owner/name@v1.0/f 2.safetensors"])
    strength, aim = draw.choice([None, 1, 0.5, -2, 1e-05]), draw.choice([None, "high", "low"])
    endings = [f":{strength}" * (strength is not None), f"@{aim}".upper() * (aim is not None)]
    text = file + "".join(draw.sample(endings, 2))
    assert EngineOptions(lora=f"{text}, {text}").lora == (Lora(file=file, strength=strength or 1, aim=aim),) * 2
    with pytest.raises(ValueError, match="strength"):
        EngineOptions(lora=f"{file}:0,5")
