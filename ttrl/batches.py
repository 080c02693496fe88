"""Work on many questions, shared among the processes and saved as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.journal import Journal, Row
from ttrl.processes import gather, spread, world

Rows = dict[str, list[Row]]  # by the journal's name for them


@dataclass(frozen=True)
class Batches:
    journal: Journal
    size: int  # for each process
    lost: dict[str, str]  # the engines add to it

    def lost_anywhere(self) -> dict[str, str]:
        """Every process must call it, and then knows of the others' lost questions."""
        self.lost.update(gather(list(self.lost.items())))
        return dict(self.lost)

    def run(
        self, title: str, counter: str, questions: Sequence[Question], work: Callable[[Sequence[Question]], Rows]
    ) -> None:
        """`counter` is the field of the progress that counts them, so that a resumed run skips what was saved."""
        size, done = self.size * world().num_processes, getattr(self.journal.progress, counter)
        if done >= len(questions):
            return
        with self.journal.meter(title, len(questions), done) as advance:
            for start in range(done, len(questions), size):
                batch = questions[start : start + size]
                results = spread(lambda share: [work(share)], batch)
                for name in results[0]:
                    self.journal.append(name, (row for result in results for row in result[name]))
                self.journal.commit(**{counter: start + len(batch)}, lost=self.lost_anywhere())
                advance(len(batch))
