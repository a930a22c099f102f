"""Cleaning a prompt, and the checks that a request passes before it reaches the model."""

import random
import re

import pytest
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from tokenizers import Tokenizer

from shapes import PROMPTS
from splitreel import RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.models.wan.cleaning import clean_prompt
from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest
from synthetic import DENSE_DEMO

PIECES = ["a fox", "“été”", "狐，雪", "🦊", "ｆｕｌｌ", "ﬁn", "ข้าวผัด", "e\u0323\u0302", "한국", "Привет", "<b>", "R&D"]
PIECES += ["&amp;", "&amp;amp;amp;lt;", "&#233;", "&#x1F98A;", "&nbsp;", "\r\n", "\t", "\0", "\ufeff", "\x1b[31m"]


@pytest.fixture(scope="module")
def demo():
    return Checkpoint.open(EngineOptions())


@pytest.fixture(scope="module")
def dense():
    return Checkpoint.open(EngineOptions(model=DENSE_DEMO))


def garbled(text, times, encoding):
    for _ in range(times):
        text = text.encode().decode(encoding)
    return text


@pytest.mark.parametrize("encoding", ["sloppy-windows-1252", "latin-1", "macroman"])
def test_cleaning_agrees_with_diffusers_on_escaped_and_garbled_text(encoding):
    draw = random.Random(0)
    for count in [*range(1, 5)] * 40 + [*range(5, 30)] * 2 + [500]:
        text = " ".join(garbled(draw.choice(PIECES), draw.choice([0, 0, 0, 1, 2, 3]), encoding) for _ in range(count))
        text = garbled(text, draw.choice([0, 0, 1]), encoding)
        assert clean_prompt(text) == prompt_clean(text), text


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("&" + "amp;" * 12_000, "too many layers"),
        ("&" + "#38;" * 12_000, "too many layers"),
        ("&#" * 3000 + "53;" + "3;" * 3000, "too many layers"),
        ("Ã" + "ƒ" * 5000, "too many layers"),
        ("狐" + "Â" * 3000 + "©", "too many layers"),
        ("a" + "\u0301\0\u0316" * 10_000, "combining marks"),
        ("a" + "&#769;&#790;" * 4000, "combining marks"),
        ("a" + "\u0f73" * 10_000, "combining marks"),
        ("&#" + "1" * 5000, "thousands of digits"),
    ],
    ids=range(9),
)
def test_text_that_would_take_quadratic_time_or_fail_to_clean_is_refused(dense, field, text, cause):
    with pytest.raises(RequestError, match=f"^{field}: .*{cause}") as caught:
        dense.resolve(VideoRequest(**{"prompt": "red", field: text}, truncate_prompt=True))
    assert caught.value.param == field


@pytest.mark.parametrize("text", ["Ça Â\x85", "&amp;amp;amp;amp;\n<b>\n&amp;amp;amp;amp;", "狐" + "Â" * 10 + "©"])
def test_cleaning_repairs_in_the_order_that_ftfy_does(text):
    assert clean_prompt(text) == prompt_clean(text)


def test_the_demo_lists_exactly_the_words_of_its_tokeniser_and_takes_all_its_prompts(demo):
    vocabulary = Tokenizer.from_file(str(demo.tokenizer.path)).get_vocab()
    assert set(demo.card.limits.prompt_words) == set(vocabulary) - {"<pad>", "</s>", "<unk>"}
    for prompt in [*PROMPTS, "A RED circle, moving left.", "“a ｒｅｄ circle”\r\n", "red"]:
        assert demo.resolve(VideoRequest(prompt=prompt, negative_prompt="blurry")).prompt == prompt


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("a cat jumping up", "'cat', 'jumping'"),
        ("A BIG big red circle moving slowly.", "'big', 'slowly'"),
        ("a red 🦊", "'🦊'"),
        ("a red_circle 2 圆", "'red_circle', '2', '圆'"),
        ("a, red, circle, moving left.", "',', '.'"),
        ("...", "'...'"),
        ("red " + " ".join("bcdefghijklm"), "'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j', 'k' and 2 more"),
    ],
)
def test_the_demo_names_the_words_that_it_does_not_know(demo, prompt, named):
    message = f"does not know {re.escape(named)}\\. It knows only these words: a, red, .*moving, left, right, up, down$"
    with pytest.raises(RequestError, match=message) as caught:
        demo.resolve(VideoRequest(prompt=prompt))
    assert caught.value.param == "prompt"


def test_another_size_than_the_cards_is_accepted_with_one_warning(demo, dense, caplog):
    demo.resolve(VideoRequest(prompt="red"))
    dense.resolve(VideoRequest(prompt="red", width=128))
    assert demo.resolve(demo.resolve(VideoRequest(prompt="red", width=128))).width == 128
    assert caplog.messages == ["this model draws only at 64x64, so a video of 128x64 will look wrong"]
    assert "draws only at 64x64" in demo.card.summary()


@pytest.mark.parametrize("sampler", ["euler", None])
def test_sigmas_are_refused_as_timesteps_but_a_stored_request_with_them_can_be_read(demo, sampler):
    sigmas = [1, 0.9, 0.75, 0.4]
    with pytest.raises(RequestError, match=r"sigmas.*1000σ.*1000,900,750,400") as caught:
        demo.resolve(VideoRequest(prompt="red", sampler=sampler, timesteps=sigmas))
    assert caught.value.param == "timesteps"
    accepted = demo.resolve(VideoRequest(prompt="red", sampler="euler", timesteps=[1000, 500, 1, 0.5]))
    assert list(ResolvedRequest(**accepted.model_dump() | {"timesteps": sigmas}).timesteps) == sigmas
