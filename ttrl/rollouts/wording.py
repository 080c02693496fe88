"""How a question is put to the model."""

from dataclasses import dataclass

from ttrl.data.types import Question
from ttrl.models.prompts import Chat

ANSWER_CUE = "Answer:"

_DIRECT = {
    "choice": "Answer with the letter of the correct option.",
    "number": "Answer with a single number.",
    "text": "Answer with a single word, a number or a short phrase.",
}
_FINAL_FORM = {"choice": "the letter of the correct option", "number": "a number", "text": "your final answer alone"}


def question_text(question: Question) -> str:
    if question.options_in_image:
        listing = [f"The options are {', '.join(question.letters)}."]
    else:
        listing = [f"{letter}. {choice}" for letter, choice in zip(question.letters, question.choices, strict=True)]
    return "\n".join([question.text or "Answer the question in the image.", *listing])


@dataclass(frozen=True)
class Wording:
    reasoning: bool = False
    max_new_tokens: int | None = None
    prefill: bool = True  # start a direct reply with the cue, so that its first token is the answer

    @property
    def is_direct(self) -> bool:
        return self.prefill and not self.reasoning

    def chat(self, question: Question) -> Chat:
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
