"""Turns prompts into a text encoder's hidden states."""

from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor, nn

from splitreel.errors import CheckpointError
from splitreel.models.config import TextEncoderConfig


class TextEncoder:
    def __init__(
        self, config: TextEncoderConfig, model: nn.Module, embed: Callable[[list[int]], Tensor], tokenizer: Path
    ) -> None:
        """`embed` looks tokens up, so that the vocabulary's two gigabytes need not be on the device."""
        self.model, self._embed = model, embed
        # transformers would rebuild this tokeniser from its vocabulary, and give umT5's unknown token another id.
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
        except Exception as error:  # tokenizers raises no narrower type
            raise CheckpointError(f"cannot read the tokenizer in {tokenizer}: {error}") from error
        self._tokenizer.no_padding()  # the encoder would mask it
        self._tokenizer.no_truncation()
        self._limit = config.MAX_TOKENS - self._tokenizer.num_special_tokens_to_add(is_pair=False)
        self._prefix = self.count_tokens(config.PREFIX) if config.PREFIX else 0
        self._negative: dict[str, Tensor] = {}  # the last one, since most requests keep the default

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text))

    def tokenize(self, text: str) -> list[int]:
        """A text that is too long is cut, and keeps its end token."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        encoding.truncate(self._limit)
        ids: list[int] = self._tokenizer.post_process(encoding).ids
        return ids

    def encode(self, text: str) -> Tensor:
        """A prompt in its template → [tokens, width]."""
        return self.encode_branches([text], lambda: None)[0]

    def encode_branches(self, texts: list[str], heartbeat: Callable[[], None]) -> list[Tensor]:
        """Encodes a prompt, and a negative prompt if there is one, in one pass over the weights."""
        prompt, *negative = texts
        new = [text for text in negative if text not in self._negative]
        embedded = [self._embed(self.tokenize(text)) for text in (prompt, *new)]
        encoded, *others = (hidden[self._prefix :] for hidden in self.model(embedded, heartbeat))
        if new:
            self._negative = dict(zip(new, others, strict=True))
        return [encoded, *(self._negative[text] for text in negative)]
