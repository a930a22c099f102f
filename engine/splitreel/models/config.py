"""Defines the base classes of a family's configurations, which also give the planner its sizes.

Nothing here needs torch. Defaults are those of the libraries that write the files. A name that ends in `numbers` counts
tensor elements, not bytes.
"""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from splitreel.layers.moe.config import MoEConfig
from splitreel.schema import ComponentConfig

Depth = Annotated[int, Field(gt=0, le=1024)]
Even = Annotated[int, Field(gt=0, multiple_of=2)]


class BlockPart(NamedTuple):
    """Describes weights of one block that are used together, and so are offloaded together."""

    module: str  # the module before whose call they must be on the device
    holders: tuple[str, ...]  # the modules that hold them
    kind: str  # Parts with the same shapes have the same kind, which `splitreel plan` shows.
    matrices: tuple[tuple[int, int], ...]  # each matrix's outputs and inputs
    other_numbers: int  # biases and norms in the model's dtype
    float32_numbers: int = 0
    every_step: bool = True  # Otherwise they are used once a job.


class TransformerConfig(ComponentConfig):
    """A transformer's config.json, and the sizes that follow from it."""

    GATED: ClassVar[bool]  # If true, a dense FFN is SwiGLU with no biases. If false, it is GELU with biases.
    patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    in_channels: PositiveInt = 16
    out_channels: PositiveInt | None = 16
    freq_dim: Even = 256
    num_attention_heads: PositiveInt
    num_layers: Depth
    ffn_dim: PositiveInt
    text_dim: PositiveInt
    rope_max_seq_len: PositiveInt = 1024

    if TYPE_CHECKING:  # Each of these is a field in one family and a property in another.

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
    def attention_parts(self) -> list[BlockPart]:
        """Returns the parts of a block other than its FFN, in their order of use."""

    @abstractmethod
    def fixed_numbers(self) -> tuple[int, int]:
        """Counts the weights that never leave the device, except routers: in the model's dtype, and in float32."""

    @abstractmethod
    def branch_tokens(self, latent_shape: tuple[int, ...], text_tokens: int) -> int:
        """Counts the tokens of one guidance branch that go through the blocks."""

    @abstractmethod
    def context_numbers(self, text_tokens: int) -> int:
        """Counts the elements that `Transformer.prepare` keeps for one guidance branch."""


class TextEncoderConfig(ComponentConfig):
    """A text encoder's config.json, its sizes, and how a prompt is prepared for it."""

    CLASS_KEY = "model_type"
    TOKENIZER: ClassVar[str]  # the tokenizer's folder
    MAX_TOKENS: ClassVar[int]
    BLOCKS: ClassVar[str]  # the path of the list of blocks
    VOCABULARY: ClassVar[str]  # the key of the embedding table
    PREFIX: ClassVar[str] = ""  # A prompt is put between these two. The prefix's tokens are cut from the encoding.
    SUFFIX: ClassVar[str] = ""
    JSON_EXAMPLE: ClassVar[str | None] = None  # given if a prompt must be a JSON object

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def clean(self, prompt: str) -> str:
        """Normalises a prompt as the model's makers do before they tokenise it."""

    @abstractmethod
    def planned_tokens(self, prompts: list[str]) -> int:
        """Returns an upper bound on these prompts' token counts. It needs no tokenizer, and rarely varies."""

    @abstractmethod
    def block_numbers(self) -> int:
        """Counts the parameters of one block."""

    @abstractmethod
    def activation_bytes(self, tokens: int, size: int) -> int:
        """Estimates the peak memory of encoding. `size` is the bytes of one number."""


def ffn_numbers(inputs: int, width: int, outputs: int) -> int:
    """Counts the weights and biases of two linear layers."""
    return width * (inputs + 1) + outputs * (width + 1)
