import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from hub import serve_hub
from splitreel import CheckpointError, Engine
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from synthetic import edit_json, recipe

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


@pytest.mark.parametrize(
    "name",
    [
        "model_index.json",
        WEIGHTS,
        "transformer_2/config.json",
        "transformer_2/diffusion_pytorch_model.safetensors",
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
        "text_encoder/model.safetensors",
        "tokenizer/tokenizer.json",
        "scheduler/scheduler_config.json",
    ],
)
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_missing_or_damaged_file_is_named(copy, name, damage):
    path = copy("a14b") / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(CheckpointError, match=name.split("/")[0] if "tokenizer" in name else name):
        Engine.load(path.parents[name.count("/")], device="cpu")


def test_a_missing_shard_is_named_and_none_may_lie_outside(copy):
    folder = copy("sharded")
    shard = sorted(folder.glob("transformer/*.safetensors"))[2]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        Engine.load(folder)
    edit_json(folder / f"{WEIGHTS}.index.json", weight_map={"key": "../model_index.json"})
    with pytest.raises(CheckpointError, match="outside its folder"):
        Engine.load(folder)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "unknown model class 'FluxPipeline'"),
        ("transformer/config.json", {"_class_name": "WanVACE"}, "unknown model class 'WanVACE'"),
        ("vae/config.json", {"_class_name": "AutoencoderKL"}, "unknown model class 'AutoencoderKL'"),
        ("vae/config.json", {"temperal_downsample": []}, "temperal_downsample needs an entry"),
        ("vae/config.json", {"dropout": 7}, "vae/config.json does not describe a model"),
        ("text_encoder/config.json", {"model_type": "clip"}, "unknown model class 'clip'"),
        ("scheduler/scheduler_config.json", {"_class_name": "DDIMScheduler"}, "DDIMScheduler"),
        ("transformer/config.json", {"in_channels": 36}, "image-to-video"),
        ("transformer/config.json", {"text_dim": 5}, "5 text channels"),
        ("transformer/config.json", {"moe": None}, "needs a moe entry"),
        ("transformer/config.json", {"moe": {"format": 2, "novel": 1}}, "format 2 is newer"),
        ("transformer/config.json", {"moe": {"format": 1}}, "moe.layers: Field required"),
        ("transformer/config.json", {"moe": recipe("top-k", 48, 20, [3])}, "names layer 3"),
        ("transformer/config.json", {"moe": recipe("top-k", 49, 20, [0])}, "past the model's 48 channels"),
        ("transformer/config.json", {"moe": recipe("top-k", 48, 21, [0, 2])}, r"up.weight has shape \[8, 20, 48\]"),
        ("transformer/config.json", {"num_layers": 4}, "blocks.3.scale_shift_table is missing"),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(copy, file, changes, message):
    folder = copy("top-k")
    edit_json(folder / file, **changes)
    with pytest.raises(CheckpointError, match=message):
        Engine.load(folder)


@pytest.mark.parametrize(
    ("file", "key", "tensor", "message"),
    [
        (WEIGHTS, "blocks.1.attn1.to_k.weight", None, "is missing"),
        (WEIGHTS, "blocks.1.attn1.to_k.bias", torch.zeros(1), r"has shape \[1\], and the configuration needs \[48\]"),
        (WEIGHTS, "blocks.1.attn1.to_k.bias", torch.zeros(48, dtype=torch.int8), "is stored as I8"),
        (WEIGHTS, "blocks.0.lora_A.weight", torch.zeros(1), "has no place"),
        ("vae/diffusion_pytorch_model.safetensors", "decoder.conv_out.bias", None, "is missing"),
        ("text_encoder/model.safetensors", "encoder.final_layer_norm.weight", None, "is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(copy, file, key, tensor, message):
    folder = copy("wan2.1")
    tensors = {name: value.clone() for name, value in load_file(folder / file).items()} | {key: tensor}
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / file)
    with pytest.raises(CheckpointError, match=f"{key} {message}"):
        Engine.load(folder)


def test_the_fingerprint_follows_the_contents_and_not_the_path(checkpoint, copy):
    def fingerprint(folder):
        return Checkpoint.open(EngineOptions(model=folder)).fingerprint

    folder = copy("wan2.1")
    assert fingerprint(folder) == fingerprint(checkpoint("wan2.1"))
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-4] + b"\1\2\3\4")
    assert fingerprint(folder) != fingerprint(checkpoint("wan2.1"))


@pytest.mark.parametrize("name", ["./no/such/folder", "/no/such", "Demo2"])
def test_a_name_that_is_no_model_is_refused_without_the_network(name):
    with pytest.raises(CheckpointError, match="is not a folder, a hub id"):
        Engine.load(name)


def test_a_hub_id_downloads_weights_and_configuration_but_no_code_or_pickle(copy, tmp_path):
    folder = copy("sharded")
    (folder / "refiner").mkdir()
    for name in (unwanted := ("pipeline.py", "transformer/diffusion_pytorch_model.bin", "refiner/model.safetensors")):
        (folder / name).write_text("not to be fetched")
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    with serve_hub(folder, tmp_path / "home") as hub:
        program = f"from splitreel import Engine; Engine.load({hub.model!r})"
        subprocess.run([sys.executable, "-c", program], env=os.environ | hub.environment, check=True)
    assert set(hub.fetched) == files - set(unwanted)
