"""One rank's view of the others: its share of each stage, and keeping in step with them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from splitreel.errors import RankLost
from splitreel.models.runtime import Runtime, Tokens
from splitreel.models.vae import WHOLE, Rows
from splitreel.placement.ranks.experts import run_spread
from splitreel.placement.ranks.modes import Parallel
from splitreel.placement.ranks.rows import SharedRows
from splitreel.placement.ranks.team import Team, connect
from splitreel.placement.ranks.tokens import SharedTokens

HOLD_SECONDS = 3


class CalledOff(Exception):
    """Raised on the followers when the leader ends a job early."""


class Ranks:
    def __init__(
        self, device: torch.device, parallel: Parallel, rank: int = 0, store: dist.Store | None = None
    ) -> None:
        """With a store, waits for the others to join."""

        def join(members: range) -> Team:
            if store is None or len(members) == 1:
                return Team(device)
            place, size = rank - members.start, len(members)
            team = Team(device, place, size, connect(dist.PrefixStore(str(members), store), place, size, device))
            team.gather(torch.zeros(1, device=device))[0].item()  # NCCL connects, and takes its memory, at first use
            return team

        self.parallel, self.rank = parallel, rank
        self.everyone = join(range(parallel.ranks))
        self._half = join(parallel.half(rank)) if parallel.halves else self.everyone
        self._teams = {self.everyone, self._half}
        self._aborted = False
        self._held: list[Exception] = []
        self._held_since = 0.0
        self.in_step = True

    @property
    def bytes_sent(self) -> int:
        return sum(team.bytes_sent for team in self._teams)

    def abort(self) -> None:
        self._aborted = True
        for team in self._teams:
            team.abort()

    def own_branches(self, texts: list[Tensor]) -> list[Tensor]:
        return [texts[self.parallel.half(self.rank).start > 0]] if self.parallel.halves and len(texts) == 2 else texts

    def share(self, run: Runtime, lengths: tuple[int, ...], guided: bool) -> Runtime:
        team = self._half if guided else self.everyone
        tokens = SharedTokens(lengths, team) if team.size > 1 else Tokens(lengths)
        experts = partial(run_spread, self._half) if self.parallel.spread else None
        return dataclasses.replace(run, tokens=tokens, spread_experts=experts)

    def both_branches(self, velocity: Tensor) -> Tensor:
        """Of a guided step. The first rank of each half tells the other half."""
        if not self.parallel.halves:
            return velocity
        half, ranks = self.parallel.half(self.rank), range(self.parallel.ranks)
        teller = 0 if half.start else half.stop
        outgoing = [[velocity] * (self.rank == half.start and other not in half) for other in ranks]
        (other,) = self.everyone.exchange(outgoing, [[velocity] * (other == teller) for other in ranks])()[teller]
        return torch.cat([other, velocity] if half.start else [velocity, other])

    def add_up(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums over the ranks, which all have the same keys."""
        if self.everyone.size == 1 or not rows:
            return dict(rows)
        keys = sorted(rows)
        total = torch.stack(self.everyone.gather(torch.cat([rows[key] for key in keys]))).sum(0)
        return dict(zip(keys, total.split([len(rows[key]) for key in keys]), strict=True))

    def rows(self, height: int) -> Rows:
        """A picture of fewer rows than ranks is decoded whole by each."""
        return SharedRows(height, self.everyone) if 1 < self.everyone.size <= height else WHOLE

    def leaders(self, word: Tensor) -> bool:
        """The leader's yes or no. Ranks on different cards could round their way to different ones."""
        return bool(self.everyone.gather(word.view(1))[0])

    def agree(self, go_on: bool = True) -> None:
        """The leader says whether the job goes on. Between two stretches, this is what the followers wait for."""
        if self.everyone.size > 1:
            self.in_step = False
            word = self.leaders(torch.tensor(go_on, device=self.everyone.device))
            self.in_step = True
            if self.rank and not word:
                raise CalledOff

    def deferring(self, heartbeat: Callable[[], None]) -> Callable[[], None]:
        """A heartbeat for use in a stretch. What it raises is held until the stretch's end, so the ranks stay in step.

        A CPU's step can take minutes, so there it is held only briefly. Raising it then ends the other ranks.
        """

        def beat() -> None:
            try:
                heartbeat()
            except Exception as error:
                if not self._held:
                    self._held, self._held_since = [error], time.monotonic()
            if self._held and self.everyone.device.type == "cpu" and time.monotonic() - self._held_since > HOLD_SECONDS:
                raise self._held.pop()

        return heartbeat if self.everyone.size == 1 else beat

    @contextlib.contextmanager
    def stretch(self) -> Iterator[None]:
        """Work that the ranks must finish together."""
        self.agree()
        self.in_step = self.everyone.size == 1
        yield
        if self.everyone.size > 1 and self.everyone.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        if self._aborted:  # NCCL then ends an exchange with its buffer unfilled, and says nothing
            raise RankLost("another rank was lost")
        self.in_step = True
        if self._held:
            raise self._held.pop()
