"""Wan2.1 T2V 1.3B at its published size, with random weights: downloaded, served, and timed beside diffusers."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load, load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from splitreel.models.wan.config import PROMPTS
from synthetic import UMT5_XXL, WAN_1_3B
from timing import row

SCRIPT = Path(__file__).with_name("cold_start.py")
PROMPT = "a red fox runs through fresh snow at dawn, filmed from low down"
NEGATIVE_PROMPT = PROMPTS["negative_prompt"]
SETTINGS = {"num_frames": 5, "num_inference_steps": 1, "guidance_scale": 6, "seed": 0}
PUBLISHED = WAN_1_3B, UMT5_XXL, {}
TOY = (
    {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 32, "num_layers": 2, "text_dim": 16},
    {"vocab_size": 512, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 3},
    {"base_dim": 4, "num_res_blocks": 1},
)


def write_published(folder, dtype=torch.float32, toy=False):
    """Writes the checkpoint with the keys and shapes of diffusers' and transformers' own modules, in 5 GB shards."""
    folder = Path(folder)
    transformer, text_encoder, vae = TOY if toy else PUBLISHED
    with torch.device("meta"):
        networks = {
            "transformer": WanTransformer3DModel(**transformer),
            "text_encoder": UMT5EncoderModel(UMT5Config(**text_encoder)),
            "vae": AutoencoderKLWan(**vae),
        }
    for name, network in networks.items():
        if name == "text_encoder":
            network.config.save_pretrained(folder / name)
        else:
            network.save_config(folder / name)
        _write_weights(network, folder / name, "model" if name == "text_encoder" else "diffusion_pytorch_model", dtype)
    _write_tokenizer(folder / "tokenizer", text_encoder["vocab_size"])
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8.0)
    scheduler.save_config(folder / "scheduler")
    index = {
        "_class_name": "WanPipeline",
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def _write_weights(network, folder, stem, dtype):
    """Drawing seven billion numbers would take minutes, so each tensor repeats one pool from a place of its own."""
    draw = random.Random(folder.name)
    pool = torch.randn(2**20 + 7, generator=torch.Generator().manual_seed(0), device="cpu")

    def values(key, shape):
        scale, offset = shape[1:].numel() ** -0.5, 0
        if len(shape) == 1 or key.endswith("gamma"):
            scale, offset = 0.05, 0 if key.endswith("bias") else 1
        elif key.endswith("SelfAttention.q.weight"):  # umT5 does not scale its logits, so its queries are small
            scale /= network.config.d_kv**0.5
        numbers = (pool.roll(draw.randrange(len(pool)))[: shape.numel()] * scale + offset).to(dtype)
        return numbers.repeat(-(-shape.numel() // len(numbers)))[: shape.numel()].view(shape)

    parameters = dict(network.named_parameters())
    split = split_torch_state_dict_into_shards(parameters, filename_pattern=stem + "{suffix}.safetensors")
    for name, keys in split.filename_to_tensors.items():
        save_file({key: values(key, parameters[key].shape) for key in keys}, folder / name, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder, size):
    """A unigram vocabulary as large as umT5's, which takes as long to load. A Chinese character is one token."""
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", *sorted(set(PROMPT + NEGATIVE_PROMPT) - {" "})]
    pieces += [f"▁{word}" for word in dict.fromkeys(PROMPT.split())]
    pieces += [f"▁{number:x}#" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def cold_start(program, model, dtype, size, out, environment):
    """Runs one contender in a new process. Gives its seconds by stage, its peak private memory and its latents."""
    import psutil

    request = SETTINGS | size | {"prompt": PROMPT, "negative_prompt": NEGATIVE_PROMPT}
    command = [sys.executable, SCRIPT, program, model, dtype, json.dumps(request), out]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
        total = time.perf_counter() - start
        assert process.returncode == 0, f"{program} failed"
        stages = json.loads(process.stdout.read().splitlines()[-1])
    seconds = {"total": total, "start, load and save": total - sum(stages.values())} | stages
    return seconds, peak / 2**30, load_file(out / "latents.safetensors")["latents"]


def difference(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def served(model, size, folder, environment):
    """POSTs a job to a server with default settings, and reads its stream. The latents are the job's last save."""
    import av

    from server import Server, until

    start = time.perf_counter()
    arguments = "--model", model, "--devices", "cpu", "--save-every", 0
    with Server(folder, *arguments, environment=environment).start(ready=False) as server:
        job = server.create(prompt=PROMPT, **SETTINGS | size)
        until(lambda: time.sleep(0.2) or server.http.get("/ready").is_success, 3600)
        ready = time.perf_counter() - start
        saved = until(lambda: [path.read_bytes() for path in server.data.glob(f"work/{job}/state*")], 3600)
        (folder / "stream.mp4").write_bytes(server.http.get(f"/v1/videos/{job}/stream", timeout=3600).content)
        stats = server.await_end(job)["stats"]
    with av.open(folder / "stream.mp4") as container:
        sizes = [f"{frame.width}x{frame.height}" for frame in container.decode(video=0)]
    facts = {"ready_seconds": ready, "streamed": f"{len(sizes)} frames of {sizes[0]}"}
    return stats, facts, load(saved[0])["latents"]


def compared(work, ours, theirs, **notes):
    """A row for each stage. The first has the notes."""
    for stage in (stage for stage in theirs if stage in ours):
        yield row(f"{work}: {stage}", ours[stage], {"diffusers": theirs[stage]}, **notes)
        notes = {}


def rows(toy=False, stored=torch.float32):
    """Needs 57 GB in the temporary folder. Each contender runs once, since diffusers takes minutes."""
    from hub import serve_hub

    wide, small = {"width": 832, "height": 480}, {"width": 128, "height": 128}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        published = write_published(folder / "published", stored, toy)
        with serve_hub(published, folder / "home") as hub:
            stats, facts, latents = served(hub.model, wide, folder, hub.environment)
        shutil.rmtree(published)
        (snapshot,) = folder.glob("home/hub/*/snapshots/*")

        offline = {"HF_HUB_OFFLINE": "1"}
        theirs, _, expected = cold_start("diffusers", snapshot, "float32", wide, folder, offline)
        facts["latents_differ_by"] = difference(latents, expected)
        yield from compared("served in float32, 832x480, 5 frames, one step", stats["seconds"], theirs, **facts)

        ours, our_peak, latents = cold_start("splitreel", snapshot, "bfloat16", small, folder, offline)
        theirs, their_peak, expected = cold_start("diffusers", snapshot, "bfloat16", small, folder, offline)
        facts = {"private_gib": our_peak, "diffusers_private_gib": their_peak}
        facts["latents_differ_by"] = difference(latents, expected)
        yield from compared("cold start in bfloat16, 128x128, 5 frames, one step", ours, theirs, **facts)
