"""Gives one rank its share of each stage, and keeps it in step with the other ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from splitreel.distributed.backends import connect_backend
from splitreel.distributed.expert_parallel import run_expert_parallel
from splitreel.distributed.process_group import ProcessGroup
from splitreel.distributed.ulysses import UlyssesTokens
from splitreel.distributed.vae_parallel import ParallelRows
from splitreel.errors import RankLost
from splitreel.layers.runtime import Runtime, Tokens
from splitreel.models.vae.decoder import Rows
from splitreel.planning.parallel import ParallelMode

DEFER_SECONDS = 3


class CancelledByLeader(Exception):
    """Raised on the followers when the leader ends a job early."""


class ParallelContext:
    """Holds a rank's process groups, and the collectives that a video needs. With one rank, each is a no-op."""

    def __init__(
        self, device: torch.device, mode: ParallelMode, rank: int = 0, store: dist.Store | None = None
    ) -> None:
        """With a store, waits for the other ranks to join."""

        def join(members: range) -> ProcessGroup:
            if store is None or len(members) == 1:
                return ProcessGroup(device)
            place, size = rank - members.start, len(members)
            backend = connect_backend(dist.PrefixStore(str(members), store), place, size, device)
            group = ProcessGroup(device, place, size, backend)
            group.all_gather(torch.zeros(1, device=device))[0].item()  # NCCL connects and takes its memory at first use
            return group

        self.mode, self.rank, self.is_leader, self._device = mode, rank, rank == 0, device
        self._world = join(range(mode.ranks))
        self._branch = join(mode.branch_ranks(rank)) if mode.cfg_parallel else self._world
        self._aborted = False
        self._deferred: list[Exception] = []
        self._deferred_at = 0.0
        self.in_step = True  # false while the ranks are inside work that they must finish together

    @property
    def bytes_sent(self) -> int:
        return sum(group.bytes_sent for group in {self._world, self._branch})

    def abort(self) -> None:
        self._aborted = True
        for group in {self._world, self._branch}:
            group.abort()

    def runtime(self, run: Runtime, lengths: tuple[int, ...], guided: bool) -> Runtime:
        """Returns the runtime with this rank's share of the tokens and of the experts."""
        group = self._branch if guided else self._world
        tokens = UlyssesTokens(lengths, group) if group.size > 1 else Tokens(lengths)
        experts = partial(run_expert_parallel, self._branch) if self.mode.expert_parallel else None
        return dataclasses.replace(run, tokens=tokens, expert_parallel=experts)

    def rows(self, height: int) -> Rows:
        """Returns this rank's share of the VAE's rows. With fewer rows than ranks, each rank decodes them all."""
        return ParallelRows(height, self._world) if 1 < self._world.size <= height else Rows()

    def own_branches(self, texts: list[Tensor]) -> list[Tensor]:
        """Picks the texts of the guidance branches that this rank computes."""
        if not self.mode.cfg_parallel:
            return texts
        return texts[:1] if 0 in self.mode.branch_ranks(self.rank) else texts[1:]

    def both_branches(self, velocity: Tensor) -> Tensor:
        """With CFG parallelism, the first rank of each branch sends its velocity to the ranks of the other branch."""
        if not self.mode.cfg_parallel:
            return velocity
        own, ranks = self.mode.branch_ranks(self.rank), range(self.mode.ranks)
        sender = 0 if own.start else own.stop
        outgoing = [[velocity] if self.rank == own.start and rank not in own else [] for rank in ranks]
        (other,) = self._world.all_to_all(outgoing, [[velocity] if rank == sender else [] for rank in ranks])()[sender]
        return torch.cat([other, velocity] if own.start else [velocity, other])

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Returns the leader's tensor. A follower gives one that differs from it only in its length."""
        if self._world.size == 1:
            return tensor
        length = int(self._world.all_gather(torch.tensor([len(tensor)], device=self._device))[0])
        like = tensor.new_empty(length, *tensor.shape[1:], device="meta")
        outgoing = [[tensor] if self.is_leader else []] * self._world.size
        return self._world.all_to_all(outgoing, [[like], *[[]] * (self._world.size - 1)])()[0][0]

    def sum(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums each row over the ranks, which all have the same keys."""
        if self._world.size == 1 or not rows:
            return dict(rows)
        keys = sorted(rows)
        total = torch.stack(self._world.all_gather(torch.cat([rows[key] for key in keys]))).sum(0)
        return dict(zip(keys, total.split([len(rows[key]) for key in keys]), strict=True))

    def smallest(self, number: int) -> int:
        return int(min(self._world.all_gather(torch.tensor([number], device=self._device))))

    def leader_says(self, flag: Tensor) -> bool:
        """Returns the leader's value of a flag. Ranks on different cards could round their way to different values."""
        return bool(self._world.all_gather(flag.view(1))[0])

    def synchronize(self, go_on: bool = True) -> None:
        """The followers wait here to hear from the leader whether the job goes on. This is how a cancel arrives."""
        self._begin(go_on)
        self.in_step = True

    def _begin(self, go_on: bool) -> None:
        """If the job goes on, `in_step` stays false, so that Ctrl-C finds no moment at which it is wrongly true."""
        if self._world.size > 1:
            self.in_step = False
            if not self.leader_says(torch.tensor(go_on, device=self._device)):
                self._deferred = []
                if not self.is_leader:
                    raise CancelledByLeader

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """Wraps work that all ranks must finish together, such as one step."""
        self._begin(go_on=True)
        yield
        if self._world.size > 1 and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        if self._aborted:  # NCCL then ends an exchange with its buffer unfilled, and says nothing
            raise RankLost("another rank was lost")
        self.in_step = True
        if self._deferred:
            raise self._deferred.pop()

    def deferring_errors(self, heartbeat: Callable[[], None]) -> Callable[[], None]:
        """Wraps a heartbeat for use in `lockstep`. Its error waits for the block's end, so the ranks stay in step.

        A CPU's step can take minutes, so there the error waits only briefly. Raising it then ends the other ranks.
        """

        def beat() -> None:
            try:
                heartbeat()
            except Exception as error:
                if not self._deferred:
                    self._deferred, self._deferred_at = [error], time.monotonic()
            if self._deferred and self._device.type == "cpu" and time.monotonic() - self._deferred_at > DEFER_SECONDS:
                raise self._deferred.pop()

        return heartbeat if self._world.size == 1 else beat
