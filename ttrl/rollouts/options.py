"""The replies that stand for a question's options, as tokens."""

import functools
from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.models.prompts import Chat, Prompter
from ttrl.rollouts.wording import ANSWER_CUE, CAPTION_CUE, Wording, in_a_caption, spoken

Tokens = tuple[int, ...]

_CUED = Chat(("",), prefill=ANSWER_CUE)


@dataclass(frozen=True)
class Menu:
    """A chat, and `ways` replies for each option, in the question's own order. An option's likelihood is their sum."""

    chat: Chat
    replies: tuple[Tokens, ...]
    ways: int

    def by_option(self) -> list[tuple[Tokens, ...]]:
        return [self.replies[start : start + self.ways] for start in range(0, len(self.replies), self.ways)]


def menu(prompter: Prompter, wording: Wording, question: Question, shift: int = 0) -> Menu:
    if wording.by_name(question):
        return Menu(wording.chat(question), _named(prompter, question.choices), 2)
    letters = _lettered(prompter, question.letters)
    return Menu(wording.chat(question.rotated(shift)), letters[-shift:] + letters[:-shift], 1)


def caption_menu(prompter: Prompter, question: Question) -> Menu:
    """The question, with each option as the subject of a caption. Most of a model's training was on captions."""
    return Menu(Chat((question.text,), question.images, prefill=CAPTION_CUE), _captioned(prompter, question.choices), 1)


@functools.lru_cache(32)
def _lettered(prompter: Prompter, letters: tuple[str, ...]) -> tuple[Tokens, ...]:
    return tuple(prompter.continuation(_CUED, letter) for letter in letters)


@functools.lru_cache(32)
def _named(prompter: Prompter, choices: tuple[str, ...]) -> tuple[Tokens, ...]:
    """A name must end, with a full stop or with the turn. Else "cat" would take all that belongs to "cat bed"."""
    bare, stopped = _bare_and_stopped(prompter, [spoken(choice) for choice in choices])
    pairs = zip(bare, stopped, strict=True)
    return tuple(reply for ids, stop in pairs for reply in (stop, (*ids, prompter.end_of_turn)))


@functools.lru_cache(32)
def _captioned(prompter: Prompter, choices: tuple[str, ...]) -> tuple[Tokens, ...]:
    """A caption goes on after its subject, so only a name that begins another has to end."""
    bare, stopped = _bare_and_stopped(prompter, [in_a_caption(choice) for choice in choices])
    unfinished = _beginnings(bare)
    return tuple(stop if ids in unfinished else ids for ids, stop in zip(bare, stopped, strict=True))


def _bare_and_stopped(prompter: Prompter, names: list[str]) -> tuple[list[Tokens], list[Tokens]]:
    bare = [prompter.continuation(_CUED, name) for name in names]
    stopped = [prompter.continuation(_CUED, f"{name}.") for name in names]
    unfinished = _beginnings(bare)  # as "St." is, of "St. Bernard"
    return bare, [stop + (prompter.end_of_turn,) * (stop in unfinished) for stop in stopped]


def _beginnings(replies: list[Tokens]) -> set[Tokens]:
    return {ids[:length] for ids in replies for length in range(len(ids))}
