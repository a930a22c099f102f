"""The parts of a checkpoint's configuration that Splitreel reads, and what every family's must answer.

Nothing here needs torch. Defaults are those of the libraries that write the files.
"""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from splitreel.layers.moe.config import MoEConfig
from splitreel.schema import ComponentConfig

Depth = Annotated[int, Field(gt=0, le=1024)]
Even = Annotated[int, Field(gt=0, multiple_of=2)]


class Part(NamedTuple):
    """Weights of one block that are used together."""

    module: str  # whose call they must be ready for
    holders: tuple[str, ...]
    kind: str
    matrices: tuple[tuple[int, int], ...]  # outputs and inputs
    other_numbers: int
    float32_numbers: int = 0
    every_step: bool = True


class TransformerConfig(ComponentConfig):
    """Sizes are counts of numbers."""

    GATED: ClassVar[bool]  # a dense FFN is SwiGLU with no biases, or GELU with them
    patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    in_channels: PositiveInt = 16
    out_channels: PositiveInt | None = 16
    freq_dim: Even = 256
    num_attention_heads: PositiveInt
    num_layers: Depth
    ffn_dim: PositiveInt
    text_dim: PositiveInt
    rope_max_seq_len: PositiveInt = 1024

    if TYPE_CHECKING:  # a field in one family, and derived in another

        @property
        def width(self) -> int: ...

        @property
        def moe(self) -> MoEConfig | None: ...

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        if self.out_channels not in (None, self.in_channels) or (self.model_extra or {}).get("image_dim"):
            raise ValueError("this is an image-to-video transformer, and Splitreel makes video from text only")
        if self.patch_size[0] != 1:
            raise ValueError("patch_size must be 1 in time")
        return self

    @property
    def patch_numbers(self) -> int:
        return self.in_channels * math.prod(self.patch_size)

    def video_tokens(self, latent_shape: tuple[int, ...]) -> int:
        return math.prod(latent_shape[2:]) // math.prod(self.patch_size)

    @abstractmethod
    def attention_parts(self) -> list[Part]:
        """All of a block that is not its FFN, in the order of use."""

    @abstractmethod
    def fixed_numbers(self) -> tuple[int, int]:
        """What never leaves the device, routers aside: in the model's dtype, and in float32."""

    @abstractmethod
    def branch_tokens(self, latent_shape: tuple[int, ...], text_tokens: int) -> int:
        """That go through the blocks."""

    @abstractmethod
    def context_numbers(self, text_tokens: int) -> int:
        """That `prepare` keeps for a branch."""


class TextEncoderConfig(ComponentConfig):
    """Sizes are counts of numbers."""

    CLASS_KEY = "model_type"
    TOKENIZER: ClassVar[str]  # its folder
    MAX_TOKENS: ClassVar[int]
    BLOCKS: ClassVar[str]  # the path of the list of blocks
    VOCABULARY: ClassVar[str]  # the key of the embedding table
    PREFIX: ClassVar[str] = ""  # around a prompt; the prefix's tokens are cut from the encoding
    SUFFIX: ClassVar[str] = ""
    JSON_EXAMPLE: ClassVar[str | None] = None  # given if a prompt must be a JSON object

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def clean(self, prompt: str) -> str: ...

    @abstractmethod
    def planned_tokens(self, prompts: list[str]) -> int:
        """No fewer than any of these has, without a tokenizer, and the same for most prompts."""

    @abstractmethod
    def block_numbers(self) -> int: ...

    @abstractmethod
    def activation_bytes(self, tokens: int, size: int) -> int:
        """For `size` bytes a number."""


def ffn_numbers(inputs: int, width: int, outputs: int) -> int:
    return width * (inputs + 1) + outputs * (width + 1)
