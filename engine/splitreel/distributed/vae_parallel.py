"""VAE parallelism splits each frame's rows among the ranks."""

import torch
from torch import Tensor

from splitreel.distributed.process_group import ProcessGroup
from splitreel.models.vae.decoder import Rows
from splitreel.planning.parallel import even_parts


class ParallelRows(Rows):
    """Gives each rank a band of rows. Neighbours exchange their edge rows (the halo), so the picture is exact."""

    def __init__(self, height: int, ranks: ProcessGroup) -> None:
        """`height` is in latent rows, and at least the number of ranks."""
        self._ranks, self._bands = ranks, even_parts(height, ranks.size)
        self._own = self._bands[ranks.rank]

    def take(self, whole: Tensor) -> Tensor:
        return whole[:, self._own.start : self._own.stop]

    def gather(self, part: Tensor) -> Tensor:
        frames, rows, *rest = part.shape
        like = [
            [part.new_empty(frames, rows // len(self._own) * len(band), *rest, device="meta")] for band in self._bands
        ]
        return torch.cat([each for (each,) in self._ranks.all_to_all([[part]] * self._ranks.size, like)()], 1)

    def extend(self, part: Tensor) -> Tensor:
        rank = self._ranks.rank
        edges = {rank - 1: [part[:, :1]], rank + 1: [part[:, -1:]]}
        parcels = [edges.get(other, []) for other in range(self._ranks.size)]
        received = self._ranks.all_to_all(parcels, parcels)()
        received[rank] = [part]
        return torch.cat([rows for parcel in received for rows in parcel], 1)

    def crop(self, extended: Tensor, scale: int = 1) -> Tensor:
        above = scale if self._ranks.rank > 0 else 0
        below = scale if self._ranks.rank < self._ranks.size - 1 else 0
        return extended[:, above : extended.shape[1] - below]
