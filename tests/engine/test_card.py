import json
import random
import re
import shutil

import pytest
from pydantic import ValidationError

from splitreel import CheckpointError, RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from synthetic import DENSE_DEMO, WAN_1_3B, WAN_5B, WAN_14B, edit_json


def card_of(folder, **options):
    return Checkpoint.open(EngineOptions(model=folder, **options)).card


@pytest.fixture
def real_card(checkpoint, tmp_path):
    """The card of a folder that has a real model's configuration, and no weights."""

    def get(variant, config, **options):
        folder = tmp_path / "any name"
        shutil.copytree(checkpoint(variant), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        for path in folder.glob("transformer*/config.json"):
            edit_json(path, **config | {"attention_head_dim": 128})
        return card_of(folder, **options)

    return get


@pytest.mark.parametrize(
    ("variant", "config", "expected"),
    [
        ("wan2.1", WAN_1_3B, (832, 480, 81, 16, 50, 6, None, 8)),
        ("wan2.1", WAN_14B, (1280, 720, 81, 16, 50, 5, None, 5)),
        ("ti2v", WAN_5B, (1280, 704, 121, 24, 50, 5, None, 5)),
        ("a14b", WAN_14B, (1280, 720, 81, 16, 40, 4, 3, 12)),
        ("wan2.1", {}, (832, 480, 81, 16, 50, 5, None, 3)),
        ("a14b", {}, (832, 480, 81, 16, 50, 5, 5, 3)),
    ],
)
def test_a_model_gets_its_makers_settings(real_card, variant, config, expected):
    r = real_card(variant, config).resolve(VideoRequest(prompt="a fox"))
    sampling = (r.num_inference_steps, r.guidance_scale, r.guidance_scale_2, r.flow_shift)
    assert (r.width, r.height, r.num_frames, r.fps, *sampling) == expected
    assert r.negative_prompt.startswith("色调艳丽")


def test_guidance_alone_holds_for_both_transformers_and_an_empty_negative_is_a_value(real_card):
    card = real_card("a14b", WAN_14B)
    request = card.resolve(VideoRequest(prompt="a fox", guidance_scale=7, negative_prompt="", seed=0))
    assert (request.guidance_scale, request.guidance_scale_2, request.negative_prompt, request.seed) == (7, 7, "", 0)
    assert card.resolve(request) == request
    assert card.resolve(VideoRequest(prompt="a fox", guidance_scale_2=2)).guidance_scale == 4
    assert len({card.resolve(VideoRequest(prompt="a fox")).seed for _ in range(3)}) > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_file_overrides_the_folders_own(tmp_path, encoding):
    text = json.dumps({"defaults": {"fps": 8, "sampler": "UniPC"}, "limits": {"max_steps": 30}}, indent=1)
    (tmp_path / "card.json").write_text(text, encoding, newline="\r\n")
    card = card_of("demo", model_card=tmp_path / "card.json")
    assert (card.defaults.fps, card.defaults.width, card.limits.max_steps, card.limits.max_frames) == (8, 64, 30, 241)
    assert re.search(r"Wan family, then .*splitreel.json, then .*card.json: .*fps=8", card.summary())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"defaults": {"steps": 4}}', "defaults.steps: unknown field"),
        ('{"defaults": {"fps": 4, "fps": 5}}', "'fps' is given twice"),
        ('{"defaults": {"num_frames": 80}}', "77 or 81"),
        ('{"limits": {"max_frames": 9}}', "81 is over the limit of 9"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(5),
)
def test_a_bad_card_is_refused_at_load(tmp_path, text, message):
    (tmp_path / "card.json").write_text(text)
    with pytest.raises(CheckpointError, match=rf"card\.json.*{message}"):
        card_of("demo", model_card=tmp_path / "card.json")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_frames": 80}, "use 77 or 81"),
        ({"width": 830}, "use 816 or 832"),
        ({"height": 5}, "use 16$"),
        ({"num_frames": 245}, "limit of 241"),
        ({"num_inference_steps": 201}, "limit of 200"),
        ({"width": 1920, "height": 1104}, "limit of 2088960"),
        ({"width": 32000, "height": 16}, "limit of 16384"),
        ({"guidance_scale_2": 3}, "two transformers"),
        ({"expert_budget": 0.5}, "routed experts"),
    ],
)
def test_what_the_model_cannot_make_is_refused(fields, message):
    with pytest.raises(RequestError, match=message) as caught:
        card_of(DENSE_DEMO).resolve(VideoRequest(prompt="a fox", **fields))
    assert caught.value.param == next(iter(fields))


def test_every_value_that_a_refusal_suggests_is_accepted(checkpoint):
    card, draw, suggestions = card_of(checkpoint("ti2v")), random.Random(0), 0
    for _ in range(300):
        name, value = draw.choice(["width", "height", "num_frames"]), draw.randint(1, 241)
        try:
            assert getattr(card.resolve(VideoRequest(prompt="a", **{name: value})), name) == value
        except RequestError as refusal:
            for nearest in map(int, str(refusal).split("use ")[1].split(" or ")):
                assert abs(getattr(card.resolve(VideoRequest(prompt="a", **{name: nearest})), name) - value) < 32
                suggestions += 1
    assert suggestions > 300


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": " \n"},
        {"prompt": "a" * 50_001},
        {"prompt": "\ud800"},
        {"seed": -1},
        {"seed": 2**63},
        {"seed": True},
        {"expert_budget": 0},
        {"guidance_scale": float("nan")},
        {"flow_shift": 0},
        {"steps": 4},
    ],
    ids=range(10),
)
def test_a_field_out_of_its_range_is_refused(fields):
    with pytest.raises(ValidationError) as caught:
        VideoRequest(**{"prompt": "a fox"} | fields)
    assert caught.value.errors()[0]["loc"] == tuple(fields)


def test_a_lingbot_folder_says_that_it_is_taken_for_the_base_model_unless_it_has_the_card(checkpoint, tmp_path, caplog):
    def sampling(card):
        return card.defaults.sampler, card.defaults.num_inference_steps, card.defaults.guidance_scale

    folder = shutil.copytree(checkpoint("lingbot"), tmp_path / "model")
    distilled = card_of(folder, model_card="lingbot-dmd")
    assert sampling(distilled) == ("dmd", 8, 1) and distilled.defaults.flow_shift == 3 and not caplog.text
    assert sampling(card_of(folder)) == ("unipc", 40, 3)
    assert re.search(r"taken for LingBot-Video's base model.*--model-card lingbot-dmd", caplog.text)
