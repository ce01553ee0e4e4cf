"""Rivals that do the same work on one workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import timing

OURS = "fusemm"
HOST_BOUND = {"rounds": 41, "burst_ms": 5.0}  # The host's speed wanders, so rivals must change places often.
# For close rivals. From idle the clock swings for a second or two, and after a change of rival for a fifth of one.
SUSTAINED = {"heating_ms": 1200.0, "rounds": 3, "burst_ms": 400.0}
SHORT_BURSTS = {"rounds": 3, "burst_ms": 120.0}


def assert_close(what: str, a: torch.Tensor, b: torch.Tensor, tolerance: float = 2e-2) -> None:
    a = a.squeeze()
    b = b.squeeze()
    error, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (a - b, b))
    if a.shape != b.shape or not error < tolerance * size:
        raise AssertionError(f"{what} differs from ours by {error / size:.3g}")


class Entrant(NamedTuple):
    """One way of doing a contest's work."""

    run: timing.Run
    # Its results in one agreed layout. None for a yardstick, which does other work and is no peer.
    comparable: Callable[[Any], Sequence[torch.Tensor]] | None = tuple


@dataclass
class Contest:
    """The entrants of one row of a table, and how to time them."""

    flops: float
    entrants: dict[str, Entrant]
    timer: Callable[[timing.Run, int, bool], float] = timing.by_events
    notes: dict[str, dict[str, float]] = field(default_factory=dict)  # Further figures, by kind and entrant.
    rounds: int = 5
    burst_ms: float = 160.0
    heating_ms: float = 0.0  # Shared among the rivals, and not counted.
    moved_bytes: float | None = None  # The least that memory must move. If given, the row shows its bound.
    derive: Callable[[dict[str, float]], dict[str, dict[str, float]]] | None = None  # Notes to show instead of ratios.

    def check_agreement(self) -> None:
        def results(entrant: Entrant) -> Sequence[torch.Tensor]:
            return entrant.comparable(entrant.run())

        ours = results(self.entrants[OURS])
        for name, entrant in self.entrants.items():
            if entrant.comparable is None:
                continue
            for index, (a, b) in enumerate(zip(ours, results(entrant), strict=True)):
                assert_close(f"result {index} of {name}", a, b)

    def measure(self, flush: bool) -> dict[str, float]:
        """The milliseconds of each entrant. With `flush`, every call starts with L2 emptied."""
        self.check_agreement()
        runs = {name: entrant.run for name, entrant in self.entrants.items()}
        if self.heating_ms and not flush:
            timing.interleave(runs, rounds=1, burst_ms=self.heating_ms / len(runs), timer=self.timer)
        return timing.interleave(runs, rounds=self.rounds, burst_ms=self.burst_ms, flush=flush, timer=self.timer)
