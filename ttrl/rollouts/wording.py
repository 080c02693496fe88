"""How a question is put to the model, and the replies that stand for its options."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from scipy.special import logsumexp

from ttrl.answers import LETTERS
from ttrl.answers.asked import content_words
from ttrl.data.types import MAX_NAME_CHARACTERS, Question
from ttrl.models.prompts import Chat, Prompter

ANSWER_CUE = "Answer:"
CAPTION_CUE = "A photo of"
_DIRECT = {
    "choice": "Answer with the letter of the correct option.",
    "number": "Answer with a single number.",
    "text": "Answer with a single word, a number or a short phrase.",
}
BRIEF = "Answer briefly."
# For the voter of that name: an instruction, and the start of the reply. See docs/method.md.
OTHER_WORDINGS = (
    ("Answer in one or two words.", ANSWER_CUE),
    ("Give a very brief answer.", ""),
    ("Reply with one word or a short phrase.", ""),
)
_FINAL_FORM = {"choice": "the letter of the correct option", "number": "a number", "text": "your final answer alone"}
_CITES_THE_LIST = re.compile(
    r"\b(?:(?:which|what)(?: \w+)? of (?:these|the (?:following|above))|(?:options?|choices?|statements?))\b", re.I
)
_INNER_CAPITAL = re.compile(r"\w[A-Z]")  # as in BMW and iPhone
_WORDS_IN_A_NAME = 6  # the likelihood of a longer option says more about its wording than about the picture
TokenIds = tuple[int, ...]


def question_text(question: Question) -> str:
    if question.options_in_image:
        listing = [f"The options are {', '.join(question.letters)}."]
    else:
        listing = [f"{letter}. {choice}" for letter, choice in zip(question.letters, question.choices, strict=True)]
    return "\n".join([question.text or "Answer the question in the image.", *listing])


def spoken(name: str) -> str:
    """A class name as a model would reply with it."""
    words = " ".join(name.replace("_", " ").split()).removesuffix(".") or name
    return words[:1].upper() + words[1:] if words.partition(" ")[0].islower() else words


def in_a_caption(name: str) -> str:
    """A class name as it would follow `CAPTION_CUE`."""
    words = " ".join(word if _INNER_CAPITAL.search(word) else word.lower() for word in spoken(name).split())
    if not words[:1].isalpha() or words.partition(" ")[0] in ("a", "an", "the"):
        return words
    return f"{'an' if words[0].lower() in 'aeiou' else 'a'} {words}"


def can_be_named(question: Question) -> bool:
    """False for options that only make sense as a list."""
    return _can_be_named(question.text, question.choices)


def suits_names(question: Question) -> bool:
    """Whether it is wise, too: the question stands without its options, and they are short."""
    if len(question.choices) > len(LETTERS):
        return True
    is_short = all(len(choice.split()) <= _WORDS_IN_A_NAME for choice in question.choices)
    return is_short and can_be_named(question) and not _CITES_THE_LIST.search(question.text)


def is_class_list(questions: Sequence[Question]) -> bool:
    """They share one list of options, which can be asked by name."""
    closed = [question for question in questions if question.choices]
    return len(set(map(frozenset, {question.choices for question in closed}))) == 1 and all(map(suits_names, closed))


@functools.lru_cache(1024)
def _can_be_named(text: str, choices: tuple[str, ...]) -> bool:
    are_distinct = len(set(map(spoken, choices))) == len(set(choices))  # else they would split their likelihood
    is_fit = bool(text) and are_distinct and max(map(len, choices), default=0) <= MAX_NAME_CHARACTERS
    return len(choices) > len(LETTERS) or is_fit and Question("", text, choices=choices).can_rotate


@dataclass(frozen=True)
class Wording:
    reasoning: bool = False
    max_new_tokens: int | None = None
    prefill: bool = True  # start a direct reply with the cue, so that its first token is the answer
    names: bool = False  # show no list, and rank each option's text as the reply
    closed: bool = False  # rank the letters of a list too, in place of reading a free reply
    instruction: str | None = None  # the line after the question, if not the built-in one
    system: str = ""
    opens: bool = False  # open questions get candidates, and a vote on those
    classic: bool = False  # ask an open question as names are asked, and not for a brief answer

    @property
    def is_direct(self) -> bool:
        return self.prefill and not self.reasoning

    def by_name(self, question: Question) -> bool:
        return question.proposed or (self.names and can_be_named(question))

    def ranks(self, question: Question) -> bool:
        return self.by_name(question) or (self.closed and self.is_direct and bool(question.choices))

    def line(self, question: Question) -> str:
        """The instruction after the question."""
        if self.instruction is not None:
            return self.instruction
        if self.reasoning:
            return f'Reason step by step. End with the line "Answer: X", where X is {_FINAL_FORM[question.kind]}.'
        if question.is_open:
            return _DIRECT[question.kind] if self.classic else BRIEF
        return _DIRECT["text" if self.by_name(question) else question.kind]

    def chat(self, question: Question) -> Chat:
        is_named = self.by_name(question)
        text = question_text(Question("", question.text) if is_named else question)
        cue = ANSWER_CUE * (self.is_direct or is_named)
        return Chat(("\n".join(filter(None, [text, self.line(question)])),), question.images, self.system, cue)

    def is_echo(self, question: Question, answer: str) -> bool:
        """It only repeats the instruction. A user's own may list the answers, so a word or two of that is no echo."""
        words = set(content_words(answer))
        is_repeated = words <= set(content_words(self.line(question))) - set(content_words(question.text))
        return is_repeated and len(words) >= (1 if self.instruction is None and not self.reasoning else 3)

    def token_limit(self, question: Question) -> int:
        if self.max_new_tokens:
            return self.max_new_tokens
        if not self.is_direct:
            return 1024
        return 32 if question.choices or self.line(question) == BRIEF else 256


BY_NAME = Wording(names=True)


@dataclass(frozen=True)
class OptionPrompt:
    """A chat, and `ways` replies for each option, in the question's own order. An option's likelihood is their sum."""

    chat: Chat
    replies: tuple[TokenIds, ...]
    ways: int

    def summed(self, logprobs: Sequence[float]) -> tuple[float, ...]:
        """From each reply's log-probability to each option's."""
        return tuple(logsumexp(numpy.reshape(logprobs, (-1, self.ways)), axis=1).tolist())

    def by_option(self) -> list[tuple[TokenIds, ...]]:
        return [self.replies[start : start + self.ways] for start in range(0, len(self.replies), self.ways)]


def option_prompt(prompter: Prompter, wording: Wording, question: Question, shift: int = 0) -> OptionPrompt:
    if wording.by_name(question):
        return named_prompt(prompter, wording.chat(question), question)
    letters = _lettered(prompter, question.letters)
    return OptionPrompt(wording.chat(question.rotated(shift)), letters[-shift:] + letters[:-shift], 1)


def named_prompt(prompter: Prompter, chat: Chat, question: Question) -> OptionPrompt:
    return OptionPrompt(chat, _named(prompter, question.choices, chat.prefill, question.proposed), 2)


def caption_prompt(prompter: Prompter, question: Question, system: str = "") -> OptionPrompt:
    """The question, with each option as the subject of a caption. Most of a model's training was on captions."""
    chat = Chat((question.text,), question.images, system, CAPTION_CUE)
    return OptionPrompt(chat, _captioned(prompter, question.choices), 1)


@functools.lru_cache(32)
def _lettered(prompter: Prompter, letters: tuple[str, ...]) -> tuple[TokenIds, ...]:
    return tuple(prompter.continuation(Chat((), prefill=ANSWER_CUE), letter) for letter in letters)


@functools.lru_cache(32)
def _named(prompter: Prompter, choices: tuple[str, ...], cue: str, is_open: bool) -> tuple[TokenIds, ...]:
    """A name must end, with a full stop or with the turn. Else "cat" would take all that belongs to "cat bed"."""
    bare, stopped = _bare_and_stopped(prompter, [spoken(choice) for choice in choices], cue, is_open)
    pairs = zip(bare, stopped, strict=True)
    return tuple(reply for ids, stop in pairs for reply in (stop, (*ids, prompter.end_of_turn)))


@functools.lru_cache(32)
def _captioned(prompter: Prompter, choices: tuple[str, ...]) -> tuple[TokenIds, ...]:
    """A caption goes on after its subject, so only a name that begins another has to end."""
    bare, stopped = _bare_and_stopped(prompter, [in_a_caption(choice) for choice in choices], CAPTION_CUE)
    unfinished = _beginnings(bare)
    return tuple(stop if ids in unfinished else ids for ids, stop in zip(bare, stopped, strict=True))


def _bare_and_stopped(
    prompter: Prompter, names: list[str], cue: str, is_open: bool = False
) -> tuple[list[TokenIds], list[TokenIds]]:
    bare, stopped = ([prompter.continuation(Chat((), prefill=cue), name + end) for name in names] for end in ("", "."))
    unfinished = _beginnings(bare)  # as "St." is, of "St. Bernard"; and an open "14." may be, of any "14.3"
    return bare, [stop + (prompter.end_of_turn,) * (is_open or stop in unfinished) for stop in stopped]


def _beginnings(replies: list[TokenIds]) -> set[TokenIds]:
    return {ids[:length] for ids in replies for length in range(len(ids))}
