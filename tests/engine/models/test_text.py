"""The text encoders, with transformers as the oracle."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import T5Config, T5EncoderModel, UMT5Config, UMT5EncoderModel

from compare import error
from splitreel import Engine, VideoRequest
from splitreel.models.lingbot.config import EXAMPLE
from splitreel.models.wan.config import Umt5Config
from splitreel.models.wan.umt5 import Umt5Encoder

SMALL = {"width": 16, "height": 16, "num_frames": 1, "num_inference_steps": 1, "seed": 0}


@pytest.mark.parametrize("activation", ["gated-gelu", "gated-silu", "relu", "gelu"])
def test_umt5_gives_transformers_hidden_states(activation):
    settings = {"vocab_size": 9, "d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 3, "feed_forward_proj": activation}
    theirs, ours = UMT5EncoderModel(UMT5Config(**settings)).eval(), Umt5Encoder(Umt5Config(**settings))
    for name, parameter in theirs.named_parameters():
        if "norm" in name or "relative" in name:
            parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    prompts = [torch.randn(tokens, 24) for tokens in (1, 512)]  # the longer has every offset that there can be
    with torch.inference_mode():
        for prompt, hidden in zip(prompts, ours(prompts, lambda: None), strict=True):
            assert error(hidden, theirs(inputs_embeds=prompt[None]).last_hidden_state[0]) < 1e-5


@pytest.mark.parametrize("variant", ["wan2.1", "lingbot"])
def test_both_prompts_take_one_pass_and_neither_changes_the_other(checkpoint, variant):
    engine, calls = Engine.load(checkpoint(variant)), []
    blocks = engine.networks.text.model.get_submodule(engine.checkpoint.text_encoder.BLOCKS)
    blocks[0].register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    first, again = (engine.generate(VideoRequest(prompt=EXAMPLE, **SMALL)) for _ in range(2))
    assert calls == [2, 1] and torch.equal(first.latents, again.latents)  # the negative prompt's encoding is kept


def test_an_unknown_character_gets_the_token_that_the_checkpoint_names(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model")
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", "▁red"]  # in umT5's order, where T5 has <unk> third
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(model / "tokenizer/tokenizer.json"))
    (model / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    loaded = Engine.load(model).checkpoint.tokenizer
    assert loaded.tokenize("red 🦊") == [5, 4, 3, 1]
    assert loaded.tokenize("red " * 600) == [5] * 511 + [1]


def test_a_t5_encoder_is_read_too(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model")
    theirs = T5EncoderModel(T5Config(vocab_size=16, d_model=24, d_kv=8, d_ff=40, num_layers=3)).eval()
    theirs.save_pretrained(model / "text_encoder")
    ids = Tokenizer.from_file(str(model / "tokenizer/tokenizer.json")).encode("a red circle").ids
    (ours,) = Engine.load(model, device="cpu").networks.text.encode_branches(["a red circle"], lambda: None)
    assert error(ours, theirs(torch.tensor([ids])).last_hidden_state[0]) < 1e-5
