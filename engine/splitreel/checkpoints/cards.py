"""Assembles a model's card from its family's defaults, the folder's own `splitreel.json`, and the user's card."""

from pathlib import Path

from splitreel.card import Abilities, CardFile, Limits, ModelCard
from splitreel.checkpoints.configuration import Configuration, warn_once
from splitreel.errors import CheckpointError, RequestError
from splitreel.models.family import SHIPPED_CARDS, ModelFacts
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest
from splitreel.schema import read_json


def read_card(model: Configuration, options: EngineOptions) -> ModelCard:
    hub_id = None if model.location.snapshot is None else options.model.lower()
    facts = ModelFacts(model.pipeline.class_name, list(model.transformers.values()), model.scheduler, hub_id)
    source, defaults = model.family.defaults(facts)
    card = makers_card = ModelCard(defaults=defaults, limits=Limits(), abilities=_abilities(model), sources=(source,))
    own_card, given = model.location.folder / "splitreel.json", options.model_card
    if own_card.exists():
        card = card.overlaid(read_json(own_card, CardFile), str(own_card))
    if isinstance(given, Path):
        card = card.overlaid(read_json(_card_file(given), CardFile), str(given))
    elif given is not None:
        card = card.overlaid(given, "the given card")
    try:
        card.resolve(VideoRequest(prompt="any"))
    except RequestError as error:  # otherwise every plain request would fail, with an error that blames the client
        raise CheckpointError(f"the defaults from {card.sources[-1]} are not a valid request: {error}") from error
    if card is makers_card and (ambiguity := model.family.ambiguity(facts)):
        warn_once(f"{options.model} {ambiguity}")
    return card


def _card_file(given: Path) -> Path:
    """A bare name that is no file may name one of the cards that come with Splitreel."""
    shipped = SHIPPED_CARDS / f"{str(given).lower()}.json"
    return shipped if len(given.parts) == 1 and not given.exists() and shipped.is_file() else given.expanduser()


def _abilities(model: Configuration) -> Abilities:
    transformers, text, vae = list(model.transformers.values()), model.text_encoder, model.vae
    config = transformers[0]
    _, tall, wide = (patch * vae.spatial_scale for patch in config.patch_size)
    return Abilities(
        width_multiple=wide,
        height_multiple=tall,
        frame_multiple=vae.temporal_scale,
        max_side=min(config.rope_max_seq_len * min(tall, wide), 16384),  # the latter is x264's limit
        max_prompt_tokens=text.MAX_TOKENS,
        structured_prompts=text.JSON_EXAMPLE is not None,
        two_transformers=len(transformers) == 2,
        routed_experts=any(each.moe is not None and each.moe.layers for each in transformers),
    )
