"""Exchanges tensors among a group of ranks. Every collective here is one all-to-all, whose sizes the shapes decide."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes

Parcels = Sequence[Sequence[Tensor]]  # a parcel is the list of tensors that go to one rank, or come from it


class ProcessGroup:
    """Is this rank's handle on a group. A group of one rank has no backend, and sends nothing."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.device, self.rank, self.size, self._backend = device, rank, size, backend
        self.bytes_sent = 0

    def all_to_all(self, outgoing: Parcels, like: Parcels) -> Callable[[], list[Sequence[Tensor]]]:
        """Starts to send `outgoing[r]` to rank r, and to receive from it tensors shaped as `like[r]`.

        The function that it returns waits for them. This rank's own parcel is not copied.
        """
        own = outgoing[self.rank]
        if self._backend is None:
            return lambda: [own]
        sent, sent_sizes, places = self._buffer(outgoing)
        for rank, parcel in enumerate(places):
            for place, tensor in zip(parcel, outgoing[rank], strict=False):
                place.copy_(tensor)
        received, received_sizes, parcels = self._buffer(like)
        self.bytes_sent += len(sent)
        pending = [self._backend.alltoall_base(received, sent, received_sizes, sent_sizes)]

        def wait() -> list[Sequence[Tensor]]:
            pending.pop().wait()  # which lets go of the buffer that was sent
            return [own if rank == self.rank else parcel for rank, parcel in enumerate(parcels)]

        return wait

    def _buffer(self, parcels: Parcels) -> tuple[Tensor, list[int], list[list[Tensor]]]:
        """Allocates one buffer for the other ranks' tensors. Returns it, each rank's size, and each tensor's view."""
        parcels = [() if rank == self.rank else parcel for rank, parcel in enumerate(parcels)]
        sizes = [[tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in parcel] for parcel in parcels]
        flat = list(itertools.chain.from_iterable(sizes))
        buffer = torch.empty(sum(flat), dtype=torch.uint8, device=self.device)
        pieces = iter(buffer.split_with_sizes(flat))
        places = [[next(pieces)[: t.nbytes].view(t.dtype).view(t.shape) for t in parcel] for parcel in parcels]
        return buffer, list(map(sum, sizes)), places

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Returns every rank's tensor. They must all have the same shape."""
        parcels = [[tensor]] * self.size
        return [each for (each,) in self.all_to_all(parcels, parcels)()]

    def abort(self) -> None:
        """Ends the exchanges that wait for a rank that is gone. gloo's end by themselves, as its sockets close."""
        if self._backend is not None and self.device.type == "cuda":
            self._backend.abort()
