"""Cleaning a prompt as Wan's makers do, and refusing one that would be cut."""

import html
from collections.abc import Callable
from pathlib import Path

import ftfy
from tokenizers import Tokenizer

from splitreel.errors import CheckpointError, RequestError
from splitreel.request import ResolvedRequest

TokenCounter = Callable[[str], int]


def clean(prompt: str) -> str:
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


def branch_prompts(request: ResolvedRequest) -> dict[str, str]:
    """The cleaned text of each guidance branch that the request runs, by the name of its field."""
    prompts = {"prompt": clean(request.prompt)}
    if request.guidance_scale > 1:
        prompts["negative_prompt"] = clean(request.negative_prompt)
    return prompts


def check_prompts(request: ResolvedRequest, count_tokens: TokenCounter, limit: int) -> None:
    prompts = branch_prompts(request)
    if not prompts["prompt"]:
        raise RequestError("prompt: must not be blank", "prompt")
    for name, text in prompts.items():
        if not request.truncate_prompt and (count := count_tokens(text)) > limit:
            advice = "shorten it, or set truncate_prompt"
            raise RequestError(f"{name} is {count} tokens long and the text encoder reads {limit}: {advice}", name)


def load_token_counter(path: Path) -> TokenCounter:
    """For a process that must not import torch, as transformers' tokenisers do."""
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise CheckpointError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text))
