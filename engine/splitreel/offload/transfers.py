"""Copies bytes to the device while it computes. Nothing here decides what is copied."""

import contextlib
import logging
import mmap
import time
import weakref
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from splitreel.checkpoints.loader import Weight
from splitreel.device.host_memory import host_available

log = logging.getLogger(__name__)

BOUNCE_BYTES = 2**26
HOST_SPARE_BYTES = 2**32  # left unpinned, for frames, ffmpeg and the page cache


class Transfer(NamedTuple):
    """Describes the copy of one stored tensor into its place on the device."""

    place: Tensor  # on the device and contiguous, or on the meta device for a weight that is used in its file
    weight: Weight
    key: str  # one of the weight's
    first: int  # `place` takes this rank's rows from this one on

    @property
    def identity(self) -> Hashable:
        """Is equal for all transfers of the same bytes."""
        return self.weight.source, self.key, self.weight.form, self.first

    def read(self) -> Tensor:
        """Returns the values for `place`, to be copied once."""
        return self.weight.source.read(self.key, self.weight.rows, self.weight.form)[self.first :]

    def mapped(self) -> Tensor:
        """Returns the values for `place`, to be copied at every step."""
        return self.weight.source.mapped(self.key, self.weight.rows, self.weight.form, self.place.dtype)[self.first :]


class Transport(Protocol):
    """Carries out transfers in the background, in the order in which they were started."""

    def start(self, transfers: list[Transfer]) -> Any:
        """Returns a ticket at once. The copies begin only after all computation issued so far."""

    def wait(self, ticket: Any) -> None:
        """Computation issued from now on begins only after the ticket's copies."""

    def keep_only(self, transfers: list[Transfer]) -> None:
        """Frees what the host holds for any transfer but these. Every ticket has been waited for."""

    def take_stalled_seconds(self) -> float:
        """Returns how long computation has waited since the last call."""

    def close(self) -> None:
        """Waits for every copy, and frees what the host holds."""


class CpuTransport:
    """Streams from the mapped file. A thread reads ahead in it, and casts as it copies."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._stalled = 0.0

    def start(self, transfers: list[Transfer]) -> Future[Any]:
        return self._thread.submit(self._copy, transfers)

    @torch.inference_mode()  # the slots may have been made in that mode, which this thread does not inherit
    def _copy(self, transfers: list[Transfer]) -> Any:
        for transfer in transfers:
            transfer.weight.source.read_ahead(transfer.key)
        for transfer in transfers:
            if not transfer.place.is_meta:
                transfer.place.copy_(transfer.mapped())

    def keep_only(self, transfers: list[Transfer]) -> None:
        """A CPU holds nothing besides its slots."""

    def wait(self, ticket: Future[Any]) -> None:
        began = time.perf_counter()
        ticket.result()
        self._stalled += time.perf_counter() - began

    def take_stalled_seconds(self) -> float:
        stalled, self._stalled = self._stalled, 0.0
        return stalled

    def close(self) -> None:
        self._thread.shutdown()


class CudaTransport:
    """Copies run on a side stream, ordered against the computation by events alone.

    A streamed weight is cast once, into pinned host memory. If the host has no room for that or the driver refuses
    it, the others stay in the mapped file and pass through two small pinned buffers. A thread issues the copies ahead
    of time. The caller waits only if a copy has not been issued when its module's turn comes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._thread = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))
        self._pinned: dict[Hashable, Tensor | None] = {}
        self._may_pin = True
        self._bounce: list[tuple[Tensor, torch.cuda.Event]] = []
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def start(self, transfers: list[Transfer]) -> Future[torch.cuda.Event]:
        return self._thread.submit(self._copy, transfers, torch.cuda.current_stream(self._device).record_event())

    @torch.inference_mode()
    def _copy(self, transfers: list[Transfer], free: torch.cuda.Event) -> torch.cuda.Event:
        self._stream.wait_event(free)
        with torch.cuda.stream(self._stream):
            for transfer in transfers:
                if (pinned := self._pin(transfer)) is not None:
                    transfer.place.copy_(pinned, non_blocking=True)
                else:
                    self._copy_through_bounce(transfer.place, transfer.mapped())
        return self._stream.record_event()

    def _pin(self, transfer: Transfer) -> Tensor | None:
        if transfer.identity not in self._pinned:
            size, pinned = transfer.place.nbytes, None
            if self._may_pin and host_available() - size > HOST_SPARE_BYTES:
                try:
                    pinned = pinned_bytes(size).view(transfer.place.dtype).view(transfer.place.shape)
                    pinned.copy_(transfer.read())
                except PinningRefused as error:
                    self._may_pin = False
                    log.warning("%s, so the other streamed weights pass through two small buffers", error)
            self._pinned[transfer.identity] = pinned
        return self._pinned[transfer.identity]

    def keep_only(self, transfers: list[Transfer]) -> None:
        self._stream.synchronize()  # a copy may still be reading what is freed here
        wanted = {transfer.identity for transfer in transfers}
        self._pinned = {key: pinned for key, pinned in self._pinned.items() if key in wanted}

    def _copy_through_bounce(self, place: Tensor, stored: Tensor) -> None:
        while len(self._bounce) < 2:  # from CUDA's own allocator, which works where registering is refused
            self._bounce.append((torch.empty(BOUNCE_BYTES, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()))
        count = BOUNCE_BYTES // place.element_size()
        for piece, source in zip(place.view(-1).split(count), stored.view(-1).split(count), strict=True):
            self._bounce.reverse()
            buffer, sent = self._bounce[0]
            sent.synchronize()
            piece.copy_(buffer.view(place.dtype)[: len(piece)].copy_(source), non_blocking=True)
            sent.record(self._stream)

    def wait(self, ticket: Future[torch.cuda.Event]) -> None:
        stream = torch.cuda.current_stream(self._device)
        reached = stream.record_event(torch.cuda.Event(enable_timing=True))
        stream.wait_event(ticket.result())
        self._stalls.append((reached, stream.record_event(torch.cuda.Event(enable_timing=True))))

    def take_stalled_seconds(self) -> float:
        stalls, self._stalls = self._stalls, []
        torch.cuda.current_stream(self._device).synchronize()
        return sum(reached.elapsed_time(resumed) for reached, resumed in stalls) / 1000

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.synchronize()
        self._pinned, self._bounce = {}, []


class PinningRefused(RuntimeError):
    """The driver will not pin host memory, as happens under WSL2."""


def pinned_bytes(size: int) -> Tensor:
    """Pins exactly this much host memory. torch's own pinned allocator would round up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # whole pages, so that no two registrations overlap
    memory, runtime = torch.frombuffer(pages, dtype=torch.uint8), torch.cuda.cudart()
    address = memory.data_ptr()
    if status := int(runtime.cudaHostRegister(address, size, 0)):
        # CUDA would blame the error on this thread's next kernel, and torch has no call that clears it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise PinningRefused(f"the driver refused to pin host memory (CUDA error {status})")
    # The callback holds the pages, so that they are unregistered before they are unmapped.
    weakref.finalize(memory.untyped_storage(), lambda _pages: runtime.cudaHostUnregister(address), pages).atexit = False
    return memory
