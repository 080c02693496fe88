"""Where work notes what it has done. This one keeps it in memory; a run folder keeps it on disk."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

ROLLOUTS, PREDICTIONS, EVIDENCE = "rollouts.jsonl", "predictions.jsonl", "evidence.jsonl"

Row = dict[str, Any]
Shares = dict[str, float]  # by answer, the leader first


@dataclass(frozen=True)
class Outcome:
    """How training went."""

    questions: int
    processes: int
    steps: int
    updates: int
    kept_step: int  # the step whose adapter was kept
    stopped: str | None  # why it ended early
    checks: list[Row]
    curve: list[Row]
    failed: bool = False  # it ended on a number that was not finite


@dataclass(frozen=True)
class Progress:
    # What the run is.
    layers: int = 0
    benchmark: str | None = None
    control: str | None = None  # for a control run, what set its rewards
    greedy: bool = False  # the method gives one reply, not a pool
    ranked: bool = False  # letters are ranked, not written
    consulted: list[str] | None = None  # by the vote that was trained on
    rescored_from: str | None = None
    adapt: list[str] | None = None
    held_out: list[str] | None = None
    # How far it has come, in the order of the work.
    screen: Row | None = None
    surveyed: int = 0
    preflight: Row | None = None
    checkpoint: str | None = None
    checks: list[Row] = field(default_factory=list)
    updates: int = 0
    favourites: dict[str, dict[str, Shares]] | None = None
    vote_epoch: int = 0
    votes: dict[str, Shares] | None = None  # the wide vote of that epoch
    training: Outcome | None = None
    scored: int = 0
    lost: dict[str, str] = field(default_factory=dict)  # questions whose picture could not be read, and why
    sampled: bool = False


class Journal:
    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path  # for checkpoints and adapters; inference writes nothing there
        self.progress = progress or Progress()
        self.seconds: dict[str, float] = {}
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._running: dict[str, float] = {}

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if name != ROLLOUTS:  # only reports read those
            self._rows[name] += map(dict, rows)

    def rewrite(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._rows[name] = list(map(dict, rows))

    def read(self, name: str) -> Iterator[Row]:
        return iter(self._rows[name])

    def commit(self, **changes: Any) -> None:
        """Make all that was appended count, together with these changes to `progress`."""
        self.progress = replace(self.progress, **changes)
        self._count_time()

    def secure(self, folder: Path) -> None:
        """Make files that were written there outlast a crash."""

    @contextlib.contextmanager
    def meter(self, title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields advance(count, **figures)."""
        yield lambda count, **figures: None

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self._running[phase] = time.perf_counter()
        try:
            yield
        finally:
            self._count_time()
            del self._running[phase]

    def _count_time(self) -> None:
        now = time.perf_counter()
        for phase, since in self._running.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + now - since
            self._running[phase] = now
