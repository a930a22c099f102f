"""Folders that `WanPipeline` runs, though they differ from the published ones. diffusers is the oracle."""

import json
import shutil

import pytest
import torch
from diffusers import WanPipeline
from tokenizers import Tokenizer
from transformers import T5Tokenizer
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

from compare import error, load_pipeline, run_pipeline
from splitreel import CheckpointError, Engine, RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel_server.commands.doctor import model as doctor
from synthetic import edit_json

REQUEST = VideoRequest(prompt="a red circle", width=32, height=32, num_frames=5, num_inference_steps=3, seed=3)


def generate(folder):
    return Engine.load(folder, device="cpu").generate(REQUEST)


def without(checkpoint, folder, transformer, **pipeline):
    shutil.copytree(checkpoint("a14b"), folder)
    if transformer is not None:
        shutil.rmtree(folder / transformer)
        pipeline[transformer] = [None, None]
    edit_json(folder / "model_index.json", **pipeline)
    return folder


@pytest.mark.parametrize(
    ("absent", "pipeline"),
    [
        ("transformer", {"boundary_ratio": 1.0}),
        ("transformer_2", {"boundary_ratio": 0.0}),
        ("transformer_2", {"boundary_ratio": 0.3}),
        (None, {"boundary_ratio": None, "_class_name": "WanVideoToVideoPipeline"}),
        (None, {"boundary_ratio": 1.5}),
    ],
)
def test_a_transformer_that_no_step_needs_may_be_absent_or_unused(checkpoint, tmp_path, absent, pipeline):
    folder = without(checkpoint, tmp_path / "model", absent, **pipeline)
    video = generate(folder)
    assert error(video.latents, run_pipeline(load_pipeline(folder), video.request, decode=False)[0]) < 1e-5


def test_a_transformer_that_a_step_needs_is_not_replaced_by_the_other(checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match="has only a transformer_2"):
        generate(without(checkpoint, tmp_path / "low", "transformer"))
    with pytest.raises(RequestError, match="below 875 need a transformer_2"):
        generate(without(checkpoint, tmp_path / "high", "transformer_2"))


@pytest.mark.parametrize("shard_size", ["10GB", "20KB"])
def test_files_of_a_float16_variant_are_read(checkpoint, tmp_path, shard_size):
    half = load_pipeline(checkpoint("wan2.1"), torch.float16)
    half.save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    video, theirs = generate(tmp_path), WanPipeline.from_pretrained(tmp_path, variant="fp16", dtype=torch.float32)
    assert error(video.latents, run_pipeline(theirs, video.request, decode=False)[0]) < 1e-5


@pytest.mark.long
def test_the_doctor_gives_diffusers_the_files_that_the_engine_read(checkpoint, tmp_path):
    folder = without(checkpoint, tmp_path / "model", "transformer", boundary_ratio=1.0)
    for path in list(folder.glob("*/*.safetensors")):
        path.rename(path.with_suffix(".fp32.safetensors"))
    finding = doctor.compare(EngineOptions(model=folder, devices="cpu"))
    assert finding.verdict == "ok" and "those of diffusers" in finding.text


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        (["", ".fp16"], ""),
        ([".bf16", ".fp32", ".ema"], ".fp32"),
        ([".ema", ".non_ema"], None),
    ],
)
def test_of_several_variants_the_plain_or_most_precise_is_read(checkpoint, tmp_path, stored, read):
    folder = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for variant in stored:
        (folder / f"text_encoder/model{variant}.safetensors").touch()
    stale = {"weight_map": {"shared.weight": "model-00001-of-00002.safetensors"}}
    if "" in stored:
        (folder / "text_encoder/model.safetensors.index.json").write_text(json.dumps(stale))
    model = Checkpoint.open(EngineOptions(model=folder))
    if read is None:
        with pytest.raises(CheckpointError, match="variants ema and non_ema"):
            model.weight_files("text_encoder")
    else:
        assert model.weight_files("text_encoder") == [folder / f"text_encoder/model{read}.safetensors"]


def test_a_tokenizer_with_only_its_sentencepiece_model_gives_t5s_tokens(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    kinds = ModelProto.SentencePiece
    pieces = [("<pad>", 0, kinds.CONTROL), ("</s>", 0, kinds.CONTROL), ("<s>", 0, kinds.CONTROL)]
    pieces += [("<unk>", 0, kinds.UNKNOWN)]  # at 3, as in umT5
    scores = {"▁": -2, "▁a": -3, "▁red": -9, "▁r": -3.5, "ed": -3.25, "▁circle": -4, "▁c": -3, "ircle": -3, "狐": -5}
    pieces += [(text, score, kinds.NORMAL) for text, score in scores.items()]
    spiece = ModelProto(pieces=[kinds(piece=text, score=score, type=kind) for text, score, kind in pieces])
    folder = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model")
    (folder / "tokenizer/tokenizer.json").unlink()
    (folder / "tokenizer/spiece.model").write_bytes(spiece.SerializeToString())

    ours = Tokenizer.from_file(str(Checkpoint.open(EngineOptions(model=folder)).tokenizer.path))
    theirs = T5Tokenizer(vocab=[(text, score) for text, score, _ in pieces], extra_ids=0)
    for prompt in ("a red circle", " a  狐 red\n", ""):
        assert ours.encode(prompt).ids == theirs(prompt).input_ids
    assert ours.encode("a☃").ids == [5, 3, 1]

    (folder / "tokenizer/spiece.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match=r"spiece\.model is not the SentencePiece model"):
        Checkpoint.open(EngineOptions(model=folder)).tokenizer.count("a")
