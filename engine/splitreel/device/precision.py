"""Says how many bytes a device takes for one number. It needs no torch."""

from typing import NamedTuple

FLOAT32 = 4  # bytes


class Precision(NamedTuple):
    """Describes how a device stores the model's numbers, for estimates of memory."""

    cuda: bool
    size: int  # bytes of the model's dtype

    @property
    def working(self) -> int:
        """Returns the bytes of a number in use. A CPU keeps a float32 copy beside the one in the model's dtype."""
        return self.size if self.cuda or self.size == FLOAT32 else self.size + FLOAT32
