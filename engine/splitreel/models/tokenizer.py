"""Tokenises prompts as the checkpoint's tokenizer.json says, without torch.

transformers would rebuild the tokeniser from its vocabulary, and give umT5's unknown token another id.
"""

from pathlib import Path

from tokenizers import Tokenizer

from splitreel.errors import CheckpointError
from splitreel.models.config import TextEncoderConfig


class PromptTokenizer:
    """Counts a prompt's tokens, and gives their ids up to the text encoder's limit."""

    def __init__(self, path: Path, config: TextEncoderConfig) -> None:
        self.path = path
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower type
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from error
        self._tokenizer.no_padding()  # the encoder would mask it
        self._tokenizer.no_truncation()
        self._limit = config.MAX_TOKENS - self._tokenizer.num_special_tokens_to_add(is_pair=False)
        self.prefix_tokens = self.count(config.PREFIX) if config.PREFIX else 0

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text))

    def tokenize(self, text: str) -> list[int]:
        """A text that is too long is cut, and keeps its end token."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        encoding.truncate(self._limit)
        ids: list[int] = self._tokenizer.post_process(encoding).ids
        return ids
