"""How a question is put to the model."""

import functools
import re
from dataclasses import dataclass, replace

from ttrl.answers import LETTERS
from ttrl.data.types import MAX_NAME_CHARACTERS, Question
from ttrl.models.prompts import Chat

ANSWER_CUE = "Answer:"
CAPTION_CUE = "A photo of"

_DIRECT = {
    "choice": "Answer with the letter of the correct option.",
    "number": "Answer with a single number.",
    "text": "Answer with a single word, a number or a short phrase.",
}
_FINAL_FORM = {"choice": "the letter of the correct option", "number": "a number", "text": "your final answer alone"}
_CITES_THE_LIST = re.compile(
    r"\b(?:(?:which|what)(?: \w+)? of (?:these|the (?:following|above))|(?:options?|choices?|statements?))\b", re.I
)
_INNER_CAPITAL = re.compile(r"\w[A-Z]")  # as in BMW and iPhone
_WORDS_IN_A_NAME = 6  # the likelihood of a longer option says more about its wording than about the picture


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

    @property
    def is_direct(self) -> bool:
        return self.prefill and not self.reasoning

    def by_name(self, question: Question) -> bool:
        return self.names and can_be_named(question)

    def ranks(self, question: Question) -> bool:
        return self.by_name(question) or (self.closed and self.is_direct and bool(question.choices))

    def chat(self, question: Question) -> Chat:
        if self.by_name(question):
            return Wording().chat(replace(question, choices=(), kind="text"))
        if self.reasoning:
            closer = f'Reason step by step. End with the line "Answer: X", where X is {_FINAL_FORM[question.kind]}.'
            return Chat((f"{question_text(question)}\n{closer}",), question.images)
        text = f"{question_text(question)}\n{_DIRECT[question.kind]}"
        return Chat((text,), question.images, prefill=ANSWER_CUE if self.prefill else "")

    def token_limit(self, question: Question) -> int:
        if self.max_new_tokens:
            return self.max_new_tokens
        if not self.is_direct:
            return 1024
        return 32 if question.choices else 256


BY_NAME = Wording(names=True)
