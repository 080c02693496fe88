"""The replies that stand for a question's options, as tokens."""

import functools
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.models.prompts import Chat, Prompter
from ttrl.rollouts.wording import ANSWER_CUE, Wording, spoken

Tokens = tuple[int, ...]

_CUED = Chat(("",), prefill=ANSWER_CUE)


@dataclass(frozen=True)
class Menu:
    """A chat, and `ways` replies for each option, in the question's own order. An option's likelihood is their sum."""

    chat: Chat
    replies: tuple[Tokens, ...]
    ways: int


def menu(prompter: Prompter, wording: Wording, question: Question, shift: int = 0) -> Menu:
    if wording.by_name(question):
        return Menu(wording.chat(question), _named(prompter, question.choices), 2)
    letters = _lettered(prompter, question.letters)
    return Menu(wording.chat(question.rotated(shift)), letters[-shift:] + letters[:-shift], 1)


@functools.lru_cache(32)
def _lettered(prompter: Prompter, letters: tuple[str, ...]) -> tuple[Tokens, ...]:
    return tuple(prompter.continuation(_CUED, letter) for letter in letters)


@functools.lru_cache(32)
def _named(prompter: Prompter, choices: tuple[str, ...]) -> tuple[Tokens, ...]:
    """A name must end, with a full stop or with the turn. Else "cat" would take all that belongs to "cat bed"."""
    names, end = [spoken(choice) for choice in choices], (prompter.end_of_turn,)
    bare = [prompter.continuation(_CUED, name) for name in names]
    stopped = [prompter.continuation(_CUED, f"{name}.") for name in names]
    unfinished = {ids[:length] for ids in bare for length in range(len(ids))}  # as "St." is, of "St. Bernard"
    pairs = zip(bare, stopped, strict=True)
    return tuple(reply for ids, stop in pairs for reply in (stop + end * (stop in unfinished), ids + end))
