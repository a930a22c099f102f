"""Checkpoints with random weights, written by diffusers, for the benchmarks and the tests."""

import json
import shutil
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

from splitreel.checkpoints.weights import stored_key
from splitreel.models.lingbot.config import LingBotConfig
from splitreel.models.lingbot.transformer import LingBotTransformer

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
DENSE_DEMO = FIXTURES / "shapes-wan"
WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
WAN_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48}
WAN_14B = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
LINGBOT_30B = {"hidden_size": 2048, "depth": 48, "num_experts": 128, "moe_intermediate_size": 768}
LINGBOT_30B |= {"n_shared_experts": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
QWEN_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
TI2V_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
TI2V_VAE |= {"in_channels": 12, "out_channels": 12}


def write_configuration(folder, transformers, vae):
    """All that `splitreel plan` reads of a model with Wan's real text encoder: no weights."""
    files = {"model_index.json": {"boundary_ratio": 0.875 if len(transformers) == 2 else None}}
    files |= {"text_encoder/config.json": UMT5_XXL, "vae/config.json": vae, "scheduler/scheduler_config.json": {}}
    for name, config in zip(("transformer", "transformer_2"), transformers, strict=False):
        files[f"{name}/config.json"] = config | (
            {"_class_name": "SplitMoETransformer3DModel"} if "moe" in config else {}
        )
    return _write_json_files(folder, files)


def write_lingbot_configuration(folder, transformer):
    """The same for LingBot-Video, with Qwen3-VL 4B."""
    files = {"model_index.json": {"_class_name": "LingBotVideoPipeline"}, "transformer/config.json": transformer}
    files |= {"text_encoder/config.json": {"text_config": QWEN_4B}, "vae/config.json": {}}
    return _write_json_files(
        folder, files | {"scheduler/scheduler_config.json": {"_class_name": "FlowUniPCMultistepScheduler"}}
    )


def _write_json_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def _vary(module):
    """Norms start as ones and zeros, which would hide a norm that is never applied."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "norm" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def write_wan(folder, transformer, vae, *, dtype=torch.float32, shard_size="10GB", **pipeline):
    """The keyword arguments go to `WanPipeline`. A `boundary_ratio` brings a second transformer."""
    torch.manual_seed(0)
    names = ["transformer", "transformer_2"][: 2 if pipeline.get("boundary_ratio") else 1]
    text = UMT5Config(vocab_size=16, d_model=transformer.get("text_dim", 4096), d_kv=8, d_ff=32, num_layers=3)
    networks = {name: WanTransformer3DModel(**transformer) for name in names}
    networks |= {"text_encoder": UMT5EncoderModel(text), "vae": AutoencoderKLWan(**vae)}
    WanPipeline(
        tokenizer=AutoTokenizer.from_pretrained(DENSE_DEMO / "tokenizer"),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        **{name: torch.nn.Module.to(_vary(network), dtype) for name, network in networks.items()},
        **pipeline,
    ).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def group(name, experts, top_k, width, reads, writes=None):
    return {"name": name, "experts": experts, "top_k": top_k, "width": width, "reads": reads, "writes": writes or reads}


def recipe(name, channels, expert_width, layers):
    """The `moe` entry of one of the three recipes."""
    every, half = [0, channels], channels // 2
    common = {"format": 1, "layers": layers, "score": "softmax", "cosine_scale": None, "normalize": True}
    common |= {"route_scale": 1.0, "shared_width": 0, "capacity_factor": None, "batch_priority": True}
    particular = {
        "channel-split": {
            "normalize": False,
            "shared_width": expert_width // 2,
            "groups": [
                group("spatial", 4, 1, expert_width, [0, half]),
                group("temporal", 4, 1, expert_width, [half, channels]),
            ],
        },
        "role-split": {
            "score": "sigmoid",
            "cosine_scale": 10.0,
            "shared_width": 2 * expert_width,
            "groups": [group("semantic", 20, 2, expert_width, every), group("generic", 80, 6, expert_width, every)],
        },
        "top-k": {"capacity_factor": 1.05, "groups": [group("experts", 8, 2, expert_width, every)]},
    }
    return common | particular[name]


def sparse_tensors(moe, channels):
    """One layer's tensors under `blocks.N.ffn.`, written from the format's table rather than from our modules."""
    shapes = {}
    for each in moe["groups"]:
        experts, inputs, outputs = each["experts"], len(range(*each["reads"])), len(range(*each["writes"]))
        shapes[f"groups.{each['name']}.router"] = (experts, inputs)
        shapes[f"groups.{each['name']}.up"] = (experts, each["width"], inputs)
        shapes[f"groups.{each['name']}.down"] = (experts, outputs, each["width"])
    if moe["shared_width"]:
        shapes |= {"shared.up": (moe["shared_width"], channels), "shared.down": (channels, moe["shared_width"])}
    tensors = {f"{name}.weight": torch.randn(shape).mul_(shape[-1] ** -0.5) for name, shape in shapes.items()}
    return tensors | {f"{name}.bias": 0.02 * torch.randn(shape[:-1]) for name, shape in shapes.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_sparse(dense, folder, moe, component="transformer", layer_tensors=None):
    """A SplitMoE copy of an unsharded checkpoint. `layer_tensors(dense FFN's tensors)` replaces the random ones."""
    torch.manual_seed(1)
    shutil.copytree(dense, folder)
    path = folder / component / "diffusion_pytorch_model.safetensors"
    tensors = load_file(dense / component / path.name)
    for layer in moe["layers"]:
        prefix = f"blocks.{layer}.ffn."
        old = {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}
        bias = old["net.2.bias"]
        new = layer_tensors(old) if layer_tensors else sparse_tensors(moe, len(bias))
        tensors |= {prefix + key: tensor.to(bias).contiguous() for key, tensor in new.items()}
    save_file(tensors, path)
    edit_json(folder / component / "config.json", _class_name="SplitMoETransformer3DModel", moe=moe)
    edit_json(folder / "model_index.json", **{component: ["splitreel", "SplitMoETransformer3DModel"]})
    return folder


def write_lingbot(folder, transformer):
    """The tiny LingBot fixture, with a random transformer of this configuration in bfloat16."""
    shutil.copytree(FIXTURES / "lingbot/model", folder)
    (folder / "transformer/config.json").write_text(json.dumps(transformer := transformer | {"text_dim": 32}))
    with torch.device("meta"):
        model = LingBotTransformer(LingBotConfig(**transformer), "transformer")
    tensors = {
        stored_key(model, key): torch.randn(tensor.shape)
        .mul_(tensor.shape[-1] ** -0.5)
        .add_(key.endswith("weight") and tensor.dim() == 1)
        .bfloat16()
        for key, tensor in model.named_parameters()
    }
    save_file(tensors, folder / "transformer/diffusion_pytorch_model.safetensors")
    return folder
