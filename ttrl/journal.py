"""Where work notes what it has done. This one keeps it in memory; a run folder keeps it on disk."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ttrl.data.types import Question
from ttrl.processes import gather, own_share, spread, world

ROLLOUTS, PREDICTIONS, EVIDENCE = "rollouts.jsonl", "predictions.jsonl", "evidence.jsonl"
Row = dict[str, Any]
Rows = dict[str, list[Row]]  # by the journal's name for them
Work = Callable[[Sequence[Question]], Rows]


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
    contrastive: bool = False  # the model matches names to images, and gives no replies
    consulted: list[str] | None = None  # by the vote that was trained on
    teachers: dict[str, str] = field(default_factory=dict)  # what each is, in words that are fit to publish
    inherited: list[str] = field(default_factory=list)  # what taught the adapter that the run starts from
    learnt: list[str] = field(default_factory=list)  # the questions whose answers from the user were trained on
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
    favourites: dict[str, dict[str, dict[str, float]]] | None = None
    vote_epoch: int = 0
    votes: dict[str, dict[str, float]] | None = None  # the vote of that epoch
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

    def meter(self, title: str, total: int, done: int = 0) -> tqdm:
        is_shown = logging.getLogger("ttrl").isEnabledFor(logging.INFO) and world().is_main_process
        return tqdm(desc=title, total=total, initial=done, disable=not is_shown)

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


@dataclass(frozen=True)
class Batches:
    """Work on many questions, shared among the processes and saved as it goes."""

    journal: Journal
    size: int  # for each process
    lost: dict[str, str]  # the engines add to it
    ask_teachers: Callable[[], None] = lambda: None  # of the candidates that open questions have by now
    expect: Callable[[Sequence[Question]], None] = lambda questions: None  # tells the engine what is coming

    def lost_anywhere(self) -> dict[str, str]:
        """Every process must call it, and then knows of the others' lost questions."""
        self.lost.update(gather(list(self.lost.items())))
        return dict(self.lost)

    def run(self, counter: str | None, questions: Sequence[Question], work: Work) -> None:
        """`counter` is the field of the progress that counts them, so that a resumed run skips what was saved.

        A lost question leaves no rows, and a resumed run tries it again.
        """
        journal, size = self.journal, self.size * world().num_processes
        done = getattr(journal.progress, counter) if counter else 0
        again = [q for q in questions[:done] if q.id in journal.progress.lost and q.id not in self.lost]
        if not (left := [*again, *questions[done:]]):
            return
        starts = range(0, len(left), size)
        self.expect([question for start in starts for question in own_share(left[start : start + size])])
        with journal.meter("Scoring" if counter == "scored" else "Voting", len(questions), done - len(again)) as bar:
            for start in starts:
                batch = left[start : start + size]
                results, lost = spread(lambda share: [work(share)], batch), self.lost_anywhere()
                for name in results[0]:
                    journal.append(
                        name, (r for result in results for r in result[name] if r["question_id"] not in lost)
                    )
                asked = {question.id for question in batch}
                still_lost = {name: why for name, why in journal.progress.lost.items() if name not in asked}
                still_lost |= {name: why for name, why in lost.items() if name in asked}
                journal.commit(
                    **{counter: done + max(0, start + len(batch) - len(again)), "lost": still_lost} if counter else {}
                )
                bar.update(len(batch))
