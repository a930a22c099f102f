"""Turns prompts into a text encoder's hidden states."""

from collections.abc import Callable

from torch import Tensor, nn

from splitreel.models.tokenizer import PromptTokenizer


class TextEncoder:
    """Tokenises and encodes prompts with any family's encoder, and caches the last negative prompt."""

    def __init__(self, model: nn.Module, tokenizer: PromptTokenizer, embed: Callable[[list[int]], Tensor]) -> None:
        """`embed` looks tokens up, so that the vocabulary need not be on the device."""
        self.model, self._tokenizer, self._embed = model, tokenizer, embed
        self._negative: dict[str, Tensor] = {}  # Most requests keep the default negative prompt.

    def encode_branches(self, texts: list[str], heartbeat: Callable[[], None] = lambda: None) -> list[Tensor]:
        """Encodes a prompt, and a negative prompt if there is one, in one pass. Each result is [tokens, width]."""
        prompt, *negative = texts
        new = [text for text in negative if text not in self._negative]
        embedded = [self._embed(self._tokenizer.tokenize(text)) for text in (prompt, *new)]
        encoded, *others = (hidden[self._tokenizer.prefix_tokens :] for hidden in self.model(embedded, heartbeat))
        if new:
            self._negative = dict(zip(new, others, strict=True))
        return [encoded, *(self._negative[text] for text in negative)]
