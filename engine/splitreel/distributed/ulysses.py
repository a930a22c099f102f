"""Sequence parallelism splits the tokens among the ranks, with Ulysses' all-to-all before and after attention."""

import math

import torch
from torch import Tensor

from splitreel.distributed.process_group import ProcessGroup
from splitreel.layers.runtime import Tokens
from splitreel.planning.parallel import even_parts
from splitreel_kernels.attention import Attention


class UlyssesTokens(Tokens):
    """Gives every rank equally many tokens. Copies of the last token pad the end, and attention never sees them."""

    def __init__(self, lengths: tuple[int, ...], ranks: ProcessGroup) -> None:
        super().__init__(lengths)
        self._ranks, self._total = ranks, sum(lengths)
        self._each = math.ceil(self._total / ranks.size)

    def _part(self, whole: Tensor, rank: int) -> Tensor:
        part = whole[:, rank * self._each : (rank + 1) * self._each]
        if missing := self._each - part.shape[1]:
            return torch.cat([part, whole[:, -1:].expand(-1, missing, *whole.shape[2:])], 1)
        return part

    def take(self, whole: Tensor) -> Tensor:
        return self._part(whole, self._ranks.rank)

    def real(self, part: Tensor) -> Tensor:
        return part[:, : max(0, self._total - self._ranks.rank * self._each)]

    def gather(self, part: Tensor) -> Tensor:
        return torch.cat(self._ranks.all_gather(part), 1)[:, : self._total]

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Trades some tokens of all heads for all tokens of some heads, and back. A rank may have no head."""
        ranks = self._ranks
        heads = even_parts(query.shape[2], ranks.size)
        outgoing = [[tensor[:, :, some.start : some.stop] for tensor in (query, key, value)] for some in heads]
        received = ranks.all_to_all(outgoing, [outgoing[ranks.rank]] * ranks.size)()
        whole = [torch.cat(parts, 1)[:, : self._total] for parts in zip(*received, strict=True)]
        del received
        attended = super().attend(attention, *whole) if heads[ranks.rank] else whole[0]
        del whole
        back = [[self._part(attended, rank)] for rank in range(ranks.size)]
        return torch.cat([part for (part,) in ranks.all_to_all(back, [parcel[:1] for parcel in outgoing])()], 2)
