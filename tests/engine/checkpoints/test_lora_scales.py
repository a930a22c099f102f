"""Each way in which a trainer states a LoRA's scale, or names its keys, gives the scale that it trained with."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from splitreel import CheckpointError
from splitreel.checkpoints.lora.changes import read_lora
from splitreel.checkpoints.lora.files import locate_lora
from splitreel.models.wan.family import MAKERS_NAMES
from splitreel.options import Lora

RANK = 16
Q, V = "blocks.0.attn1.to_q", "blocks.1.attn1.to_v"
SHAPES = {f"{Q}.weight": [8, 8], f"{V}.weight": [8, 8]}


def matrices(module, down="lora_A.weight", up="lora_B.weight"):
    return {f"{module}.{down}": torch.ones(RANK, 8), f"{module}.{up}": torch.ones(8, RANK)}


def write(path, header=None, alphas=(), prefix="transformer.", **names):
    tensors = matrices(prefix + Q, **names) | matrices(prefix + V, **names)
    tensors |= {f"{prefix}{module}.alpha": torch.tensor(alpha) for module, alpha in zip((Q, V), alphas, strict=False)}
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in (header or {}).items()}
    save_file(tensors, path, texts or None)
    return path


def scales(path, aim=None):
    """Measures what is added to each weight, as a multiple of up · down."""
    file = locate_lora(Lora(file=str(path), aim=aim), ["transformer", "transformer_2"] if aim else ["transformer"])
    weights = {key: torch.zeros(shape) for key, shape in SHAPES.items()}
    for key, change in read_lora(file, SHAPES, MAKERS_NAMES):
        change.add_to(weights[key])
    return [weight.mean().item() / RANK for weight in weights.values()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "style.safetensors"


@pytest.mark.parametrize(
    "header",
    [
        {"lora_alpha": "4"},
        {"network_alpha": "4.0"},
        {"alpha": "4"},
        {"LoRA-Alpha": " 4 "},
        {"ss_network_alpha": "4.0", "ss_network_dim": "16", "ss_tag_frequency": {"10_lora": {"alpha": 3}}},
        {"transformer.lora_alpha": "4", "text_encoder.lora_alpha": "8"},
        {"lora_config": {"r": 16, "lora_alpha": 4}, "lora_alpha": "4.0", "network_alpha": "None"},
        {"config": {"network": {"linear": 16, "linear_alpha": 4, "conv_alpha": 1}, "loss": {"alpha": 0.9}}},
        {"config": {"lora": json.dumps({"rank": 16, "alpha": 4}), "optimizer": {"alpha": 0.99}}},
        {"lora_adapter_metadata": {"transformer.lora_alpha": 4, "transformer_2.lora_alpha": 2}},
        {"lora_alpha": "1", "use_rslora": "True"},
        {"ss_network_alpha": "1", "ss_network_args": {"rs_lora": "True"}},
        {f"transformer.{Q}.alpha": "4", f"transformer.{V}.alpha": "4"},
        {"network_alphas": {f"{Q}.alpha": 4, f"{V}.alpha": 4}},
    ],
)
def test_an_alpha_in_the_header_scales_the_lora(path, header):
    assert scales(write(path, header)) == [0.25, 0.25]


@pytest.mark.parametrize(
    ("header", "alphas", "expected"),
    [
        ({}, (), [1, 1]),
        ({"lora_alpha": 4}, (8,), [0.5, 0.25]),
        ({"lora_alpha": 4}, (8, 4), [0.5, 0.25]),
        ({"ss_network_alpha": "Dynamic"}, (8, 2), [0.5, 0.125]),
        ({"ss_network_alpha": 1}, (16, 16), [1, 1]),
        ({"lora_alpha": 2, "use_rslora": True}, (2, 8), [0.5, 0.5]),
        ({"ss_network_module": "networks.lora_wan", "ss_network_alpha": 4}, (), [1, 1]),
        ({"lora_alpha": 4, "alpha_pattern": {r"^blocks\.[1-9]\d{0,2}\..*": 8, "to_v": 2, "o_q": 1}}, (), [0.25, 0.5]),
    ],
)
def test_the_statement_that_is_true_of_a_module_applies(path, header, alphas, expected):
    assert scales(write(path, header, alphas)) == expected


def test_each_transformer_takes_its_own_settings(path):
    header = {"lora_adapter_metadata": {"transformer.lora_alpha": 4, "transformer_2.lora_alpha": 8}}
    assert scales(write(path, header, prefix="transformer_2."), "low") == [0.5, 0.5]
    assert scales(write(path, header, prefix="transformer."), "low") == [0.25, 0.25]


@pytest.mark.parametrize(
    ("header", "alphas", "cause"),
    [
        ({"lora_alpha": 4, "network_alpha": 8}, (), "two scales: .*_alpha in its header is [48], and .* is [48]"),
        ({"lora_alpha": 4, "lora_config": {"lora_alpha": 8}}, (), "lora_config.lora_alpha in its header is 8"),
        ({"lora_alpha": 4}, (8, 8), "to_q.alpha' is 8, and lora_alpha in its header is 4"),
        ({"lora_alpha": 4, "r": 32}, (), "no matrix has that rank"),
        *(({"lora_alpha": value}, (), "must be a number above 0") for value in ("four", "NaN", "0", "true", "[4]")),
        ({"use_rslora": "perhaps"}, (), "must be true or false"),
        ({"lora_config": "{'lora_alpha': 4}"}, (), "lora_config in its header mentions an alpha"),
        ({"lora_config": "[" * 100_000}, (), "recursion"),
        ({"lora_config": {"init_lora_weights": "pissa_niter_4"}}, (), "changes the base model"),
        ({"alpha_pattern": {"(": 4}}, (), "not a regular expression"),
        ({"alpha_pattern": {r"(.*|.)*(.*|.)*(.*|.)*\3\4\5\d": 4}}, (), "too costly"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 4}}, (), "too costly"),
        *(({}, (odd,), "to_q.alpha' must be one finite") for odd in ([], [4, 8], float("nan"), 0, True)),
    ],
)
def test_a_scale_that_is_in_doubt_is_refused_by_name(path, header, alphas, cause):
    with pytest.raises(CheckpointError, match=cause):
        scales(write(path, header, alphas))


@pytest.mark.parametrize("name", ["pytorch_lora_weights", "adapter_model", "renamed"])
def test_a_folder_is_read_with_its_configuration(tmp_path, name):
    path = write(tmp_path / f"{name}.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 16, "lora_alpha": 4}', "utf-8-sig")
    assert scales(tmp_path) == scales(path) == [0.25, 0.25]
    with pytest.raises(CheckpointError, match=r"its header is 8, and lora_alpha in adapter_config\.json is 4"):
        scales(write(path, {"lora_alpha": 8}))


def test_another_loras_configuration_is_not_applied(path, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 16, "lora_alpha": 4}')
    write(path)
    other = write(tmp_path / "other.safetensors")
    with pytest.raises(CheckpointError, match="may be another LoRA's"):
        scales(path)
    with pytest.raises(CheckpointError, match=r"both other\.safetensors and style\.safetensors"):
        scales(tmp_path)
    other.rename(tmp_path / "adapter_model.safetensors")
    assert scales(path) == [1, 1] and scales(tmp_path) == [0.25, 0.25]


@pytest.mark.parametrize("seed", range(40))
def test_the_names_that_training_tools_add_are_ignored(path, seed):
    draw = random.Random(seed)
    steps = Q.split(".")
    for wrapper in draw.sample(["_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"], 2):
        steps.insert(draw.choice([0, 2]), wrapper)
    steps += draw.choice([[], ["base_layer"]])
    if seed % 4:
        prefix = draw.choice(["", "module.base_model.model.", "_orig_mod.transformer.", "pipe.dit.", "net."])
        adapter = draw.choice(["", ".default", ".default_0", ".my style"])
        tensors = matrices(prefix + ".".join(steps), f"lora_A{adapter}.weight", f"lora_B{adapter}.weight")
    else:
        prefix = draw.choice(["lora_unet_", "lora_transformer_"])
        tensors = matrices(prefix + "_".join(steps), "lora_down.weight", "lora_up.weight")
    save_file(tensors, path)
    assert scales(path) == [1, 0]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (matrices(f"controlnet.{Q}"), "matches nothing"),
        (matrices(f"transformer_{Q}"), "matches nothing"),
        (matrices(f"lora_transformer_transformer_{Q}"), "matches nothing"),
        (matrices(Q) | {f"{Q}.base_layer.weight": torch.ones(8, 8)}, "base_layer.weight' matches nothing"),
        (matrices(Q, "lora_A.one", "lora_B.one") | matrices(V, "lora_A.two", "lora_B.two"), "several adapters"),
    ],
)
def test_keys_of_another_network_or_adapter_are_refused(path, tensors, cause):
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=cause):
        scales(path)
