"""How many bytes a device takes for a number. It needs no torch."""

from typing import NamedTuple

FLOAT32 = 4  # bytes


class Precision(NamedTuple):
    """How a device holds numbers."""

    cuda: bool
    size: int  # bytes of the model's dtype

    @property
    def working(self) -> int:
        """A CPU computes in float32 whatever the dtype, beside the rounded copy."""
        return self.size if self.cuda or self.size == FLOAT32 else self.size + FLOAT32
