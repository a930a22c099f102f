"""Prepares the text that each guidance branch encodes, and refuses a prompt that the model could not use."""

import json
import re
import unicodedata
from collections.abc import Callable

from splitreel.card import ModelCard
from splitreel.errors import RequestError
from splitreel.models.config import TextEncoderConfig
from splitreel.request import ResolvedRequest

MAX_NAMED_WORDS = 10
# A tokeniser with a list of words reads a punctuation mark as an unknown word. The demo draws correctly with two
# of them, and not always with five.
MAX_PUNCTUATION = 2


def is_plain_text(prompt: str) -> bool:
    """Returns false for JSON, and for text that starts like a JSON object."""
    return not prompt.lstrip("\ufeff \t\r\n").startswith("{")


def branch_prompts(request: ResolvedRequest, encoder: TextEncoderConfig) -> dict[str, str]:
    """Returns the text of each guidance branch that the request runs, by the name of its field."""
    names = ["prompt", "negative_prompt"] if request.guidance_scale > 1 else ["prompt"]
    return {name: encoder.PREFIX + _clean(request, name, encoder) + encoder.SUFFIX for name in names}


def _clean(request: ResolvedRequest, name: str, encoder: TextEncoderConfig) -> str:
    try:
        return encoder.clean(getattr(request, name))
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from error


def check_prompts(
    request: ResolvedRequest, card: ModelCard, encoder: TextEncoderConfig, count_tokens: Callable[[str], int]
) -> None:
    texts = branch_prompts(request, encoder)
    prompt = texts["prompt"].removeprefix(encoder.PREFIX).removesuffix(encoder.SUFFIX)
    if not prompt:
        raise RequestError("prompt: must not be blank", "prompt")
    if card.limits.prompt_words:
        _check_words(prompt, card.limits.prompt_words)
    if encoder.JSON_EXAMPLE is not None:
        _check_structured(prompt, encoder.JSON_EXAMPLE)
    for name, text in texts.items():
        if not request.truncate_prompt and (count := count_tokens(text)) > encoder.MAX_TOKENS:
            lengths = f"is {count} tokens long and the text encoder reads {encoder.MAX_TOKENS}"
            raise RequestError(f"{name} {lengths}: shorten it, or set truncate_prompt", name)


def _check_words(prompt: str, known_words: tuple[str, ...]) -> None:
    """The negative prompt is not checked, because unknown words in it do not spoil the video."""
    known, tokens = set(_split(" ".join(known_words))), _split(prompt)
    unknown = [token for token in tokens if token not in known]
    words = [token for token in unknown if not _is_punctuation(token)]
    if not words and len(unknown) <= MAX_PUNCTUATION and len(unknown) < len(tokens):
        return
    at_fault = list(dict.fromkeys(words or unknown))
    named = ", ".join(repr(token[:40]) for token in at_fault[:MAX_NAMED_WORDS])
    if len(at_fault) > MAX_NAMED_WORDS:
        named += f" and {len(at_fault) - MAX_NAMED_WORDS} more"
    raise RequestError(
        f"this model does not know {named}. It knows only these words: {', '.join(known_words)}", "prompt"
    )


def _split(text: str) -> list[str]:
    """Splits text as the demo's tokeniser does: in lower case, into words and runs of other characters."""
    return re.findall(r"\w+|[^\w\s]+", text.lower())


def _is_punctuation(token: str) -> bool:
    return all(unicodedata.category(character).startswith("P") for character in token)


def _check_structured(prompt: str, example: str) -> None:
    if is_plain_text(prompt):
        raise RequestError(
            f"this model needs a JSON object as its prompt, or --prompt-rewriter. For example: {example}", "prompt"
        )
    try:
        json.loads(prompt, strict=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the prompt is not valid JSON ({error}). For example: {example}", "prompt") from error
