"""Format 2 of a SplitMoE entry names its recipe, and format 1 is still read."""

import json

import pytest
from pydantic import ValidationError

from splitreel.checkpoints.locate import DEMO
from splitreel.layers.moe.config import MoEConfig
from synthetic import recipe

RECIPES = ("channel-split", "role-split", "top-k")


def entry(name, **changes):
    return recipe(name, 48, 20, [0]) | {"format": 1} | changes


@pytest.mark.parametrize("name", RECIPES)
def test_format_1_is_read_as_format_2_with_its_routers_recipe(name):
    config = MoEConfig.model_validate(entry(name))
    assert config.recipe == name
    assert json.loads(config.model_dump_json()) == entry(name, format=2, recipe=name)
    assert MoEConfig.model_validate(config.model_dump()) == config


@pytest.mark.parametrize("stored", [*RECIPES, None])
def test_format_2_keeps_its_recipe_whatever_the_router_is(stored):
    assert MoEConfig.model_validate(entry("role-split", format=2, recipe=stored)).recipe == stored


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, r"recipe\s+Field required"),
        ({"format": 2, "recipe": "other"}, "'channel-split', 'role-split' or 'top-k'"),
        ({"recipe": "top-k"}, "format 1 has no recipe key"),
        ({"format": 3, "novel": 1}, "format 3 is newer than the 2"),
    ],
)
def test_an_entry_that_does_not_fit_its_format_is_refused(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        MoEConfig.model_validate(entry("top-k", **changes))


def test_the_demo_is_format_1():
    stored = json.loads((DEMO / "transformer/config.json").read_text())["moe"]
    assert stored["format"] == 1 and MoEConfig.model_validate(stored).recipe == "channel-split"
