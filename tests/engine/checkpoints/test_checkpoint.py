import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel import CheckpointError, Engine
from splitreel.checkpoints import fingerprint as fingerprints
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
        ("transformer/config.json", {"moe": {"format": 3, "novel": 1}}, "format 3 is newer"),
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


def test_a_large_models_fingerprint_changes_with_any_one_tensor_or_expert(copy, monkeypatch):
    monkeypatch.setattr(fingerprints, "HASHED_WHOLE_BYTES", 0)
    folder = copy("wan2.1")
    tensors = {"a": torch.zeros(3 * 2**20), "b": torch.zeros(5), "c": torch.zeros(2**14), "d": torch.zeros(3 * 2**20)}
    tensors["experts"] = torch.zeros(40, 32, 64)
    found = set()
    for part in (torch.zeros(1), tensors["b"], tensors["c"], tensors["experts"][17], tensors["experts"][18]):
        part += 1
        save_file(tensors, folder / WEIGHTS)
        found.add(Checkpoint.open(EngineOptions(model=folder)).fingerprint)
    assert len(found) == 5


def test_the_fingerprints_that_the_first_release_stored_are_recognised(checkpoint):
    plain, fp8 = (
        "8fcf66a53b6556b89f5b63ec3c9ea35381192ed4",
        "2b6d3aed18187a51f2f1f6f1116b9cc03ff7050f",
    )  # computed by Splitreel 0.1.0

    def recognised(name, **options):
        model = Checkpoint.open(EngineOptions(model=checkpoint(name), **options))
        return [model.same_model(stored) for stored in (plain, fp8, model.fingerprint)]

    assert recognised("dense") == [True, False, True]
    assert recognised("dense", quantize="fp8") == [False, True, True]
    assert recognised("demo") == [False, False, True]


@pytest.mark.parametrize(
    ("files", "given", "advice"),
    [
        (["x.safetensors"], "x.safetensors", "is a single file.*--lora.*from_single_file.*save_pretrained"),
        (["models/x.GGUF"], "models/x.GGUF", "is a single file.*GGUF is not read.*--quantize fp8"),
        (["x.ckpt"], "x.ckpt", "pickle.*safetensors"),
        (["m/config.json", "m/Wan2.1_VAE.pth"], "m", "layout of Wan's makers.*ends in -Diffusers"),
        (["m/high_noise_model/config.json"], "m", "layout of Wan's makers"),
        (["m/model_index.json", f"m/{WEIGHTS}"], f"m/{WEIGHTS}", "give --model .*/m$"),
        (["m/model_index.json", f"m/{WEIGHTS}"], "m/transformer", "give --model .*/m$"),
        (["m/snapshots/abc/model_index.json"], "m", "give --model .*/m/snapshots/abc$"),
    ],
)
def test_a_path_that_exists_and_is_no_model_says_what_to_do(tmp_path, monkeypatch, files, given, advice):
    monkeypatch.chdir(tmp_path)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=advice):
        Checkpoint.open(EngineOptions(model=given))
