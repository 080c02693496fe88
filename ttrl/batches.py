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
        """`counter` is the field of the progress that counts them, so that a resumed run skips what was saved.

        A lost question leaves no rows, and a resumed run tries it again.
        """
        journal, size = self.journal, self.size * world().num_processes
        done = getattr(journal.progress, counter)
        again = [q for q in questions[:done] if q.id in journal.progress.lost and q.id not in self.lost]
        if not (left := [*again, *questions[done:]]):
            return
        with journal.meter(title, len(questions), done - len(again)) as advance:
            for start in range(0, len(left), size):
                batch = left[start : start + size]
                results, lost = spread(lambda share: [work(share)], batch), self.lost_anywhere()
                for name in results[0]:
                    journal.append(
                        name, (r for result in results for r in result[name] if r["question_id"] not in lost)
                    )
                asked = {question.id for question in batch}
                still_lost = {name: why for name, why in journal.progress.lost.items() if name not in asked}
                still_lost |= {name: why for name, why in lost.items() if name in asked}
                journal.commit(**{counter: done + max(0, start + len(batch) - len(again))}, lost=still_lost)
                advance(len(batch))
