"""Counts what each question costs, including descriptions, pruned beams, repairs and judges."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ttrl.rollouts.types import Engine, Reply, Request

UNITS = ("calls", "tokens", "layer_applications")


class Ledger:
    def __init__(self) -> None:
        self.by_question: dict[str, Counter[str]] = defaultdict(Counter)

    def settle(self, question_id: str) -> dict[str, int]:
        spent = self.by_question.pop(question_id, Counter())
        return {unit: spent[unit] for unit in UNITS}


class MeteredEngine:
    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self._engine, self._ledger, self.prompter = engine, ledger, engine.prompter

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return self._charge(requests, self._engine.generate(requests))

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        replies = self._engine.beam_search(request, width)  # type: ignore[attr-defined]
        return self._charge([request] * len(replies), replies)

    def _charge(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        for request, reply in zip(requests, replies, strict=True):
            # The paper's measure: the layers on the path, before any sharing.
            layers = request.path.layer_applications(self.prompter.layer_count)
            spent = {"calls": 1, "tokens": len(reply.token_ids), "layer_applications": layers}
            self._ledger.by_question[request.question_id].update(spent)
        return replies
