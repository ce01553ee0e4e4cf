"""Rivals that do the same work on one workload."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from . import timing

OURS = "fusemm"
HOST_BOUND = {"rounds": 41, "burst_ms": 5.0}  # The host's speed wanders, so rivals must change places often.
# For close rivals. From idle the clock swings for a second or two, and after a change of rival for a fifth of one.
SUSTAINED = {"heating_ms": 1200.0, "rounds": 3, "burst_ms": 400.0}
SHORT_BURSTS = {"rounds": 3, "burst_ms": 120.0}
TOLERANCE = 2e-2
FP8_TOLERANCE = 0.1  # Rounding one operand to three bits of mantissa costs 0.027, and a layer rounds several.

Results = Sequence[torch.Tensor]
Notes = dict[str, dict[str, float]]  # Figures by their kind, and then by entrant.


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    got = got.squeeze()
    wanted = wanted.squeeze()
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {tuple(got.shape)}, and should be {tuple(wanted.shape)}")
    error, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (got - wanted, wanted))
    return float(error / size)


def alone(result: torch.Tensor) -> Results:
    """For an entrant that returns one tensor."""
    return [result]


def unchecked(result: Any) -> Results:
    """For an entrant that no other is compared with."""
    return []


def deferred(prepare: Callable[..., timing.Run], *arguments: Any, **options: Any) -> timing.Run:
    """The call that `prepare` returns, prepared when it is first run. So a failure there costs only that entrant."""
    prepared = cache(partial(prepare, *arguments, **options))
    return lambda: prepared()()


def speeds_over_bf16(ms: dict[str, float]) -> Notes:
    """Where the first entrant is the one in bf16."""
    first, *others = ms
    return {"speed over bf16": {name: ms[first] / ms[name] for name in others}}


class Entrant(NamedTuple):
    """One way of doing a contest's work."""

    run: timing.Run
    # Its results in one agreed layout. None for a yardstick, which does other work and is no peer.
    comparable: Callable[[Any], Results] | None = tuple
    expected: Callable[[], Results] | None = None  # What those must be close to, if not to the first entrant's.
    tolerance: float = TOLERANCE


@dataclass
class Contest:
    """The entrants of one row of a table, and how to time them. The first is ours, whose time the row shows."""

    flops: float
    entrants: dict[str, Entrant]
    timer: Callable[[timing.Run, int, bool], float] = timing.by_events
    notes: Notes = field(default_factory=dict)
    probes: dict[str, Callable[[timing.Run], float]] = field(default_factory=dict)  # Each makes a kind of note.
    graphed: bool = False  # Whether calls are replayed as CUDA graphs.
    shows_errors: bool = False  # Of the entrants that have `expected` results.
    rounds: int = 5
    burst_ms: float = 160.0
    heating_ms: float = 0.0  # Shared among the rivals, and not counted.
    moved_bytes: float | None = None  # The least that memory must move. If given, the row shows its bound.
    derive: Callable[[dict[str, float]], Notes] | None = None  # Notes to show instead of ratios.

    @property
    def ours(self) -> str:
        return next(iter(self.entrants))

    def _results(self, name: str, run: timing.Run) -> Results | None:
        returned = run()
        comparable = self.entrants[name].comparable
        return comparable(returned) if comparable else None

    def _error(self, name: str, results: Results | None, ours: Results | None) -> float:
        """The largest among the results. Raises if it is too large."""
        entrant = self.entrants[name]
        if results is None or (results is ours and not entrant.expected):
            return 0.0
        wanted = entrant.expected() if entrant.expected else ours
        errors = [relative_error(*pair) for pair in zip(results, wanted, strict=True)]
        for index, error in enumerate(errors):
            if not error < entrant.tolerance:
                raise AssertionError(f"result {index} of {name} is off by {error:.3g}")
        return max(errors, default=0.0)

    def check(self) -> tuple[dict[str, timing.Run], dict[str, float]]:
        """The calls that give the right results, and their errors. A rival that fails is reported and left out."""
        prepare = timing.graphed if self.graphed else lambda run: run
        runs = {self.ours: prepare(self.entrants[self.ours].run)}
        ours = self._results(self.ours, runs[self.ours])
        errors = {self.ours: self._error(self.ours, ours, ours)}
        for name, entrant in list(self.entrants.items())[1:]:
            try:
                run = prepare(entrant.run)
                errors[name] = self._error(name, self._results(name, run), ours)
                runs[name] = run
            except Exception:
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return runs, errors

    def measure(self, flush: bool) -> tuple[dict[str, float], Notes]:
        """The milliseconds and the notes of each entrant that works. With `flush`, calls start with L2 emptied."""
        runs, errors = self.check()
        notes = {kind: {name: probe(run) for name, run in runs.items()} for kind, probe in self.probes.items()}
        if self.shows_errors:
            notes["error in thousandths"] = {name: 1e3 * errors[name] for name in runs if self.entrants[name].expected}
        if self.heating_ms and not flush:
            timing.interleave(runs, rounds=1, burst_ms=self.heating_ms / len(runs), timer=self.timer)
        ms = timing.interleave(runs, rounds=self.rounds, burst_ms=self.burst_ms, flush=flush, timer=self.timer)
        return ms, (self.derive(ms) if self.derive else {}) | self.notes | notes
