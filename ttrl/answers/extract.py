from collections.abc import Callable, Sequence
from typing import Literal

from ttrl.answers import markup
from ttrl.answers.asked import Asked
from ttrl.answers.choices import LETTERS, read_choice
from ttrl.answers.open_ended import read_open

Kind = Literal["choice", "number", "text"]
Reader = Callable[[str, Sequence[str] | None, Kind], str | None]


def extract_answer(
    text: str,
    choices: Sequence[str] | None = None,
    kind: Kind | None = None,
    *,
    truncated: bool | None = None,
    question: str | None = None,
) -> str | None:
    """The answer that a reply finally commits to, or None. It never guesses.

    A choice comes back as its Latin letter, a number as a decimal or a fraction, and text in lower case or as LaTeX.
    `kind` defaults to "choice" if there are `choices`, else to "text"; a choice without `choices` may be A to J.
    `truncated` says whether the reply hit the token limit; left out, that is judged from how it ends.
    `question` is the question's text. It helps to tell the answer from what the reply only repeats.
    """
    if kind not in (None, "choice", "number", "text"):
        raise ValueError(f"kind must be choice, number or text, not {kind!r}")
    if choices and len(choices) > len(LETTERS):
        raise ValueError(f"at most {len(LETTERS)} choices have a letter")
    visible = markup.visible_text(text)
    if not visible:
        return None
    cut_off = markup.looks_cut_off(visible) if truncated is None else truncated
    asked = Asked(question)
    if kind == "choice" or (kind is None and choices):
        return read_choice(visible, [str(choice) for choice in choices or LETTERS[:10]], asked, cut_off)
    return read_open(visible, asked, cut_off, wants_number=kind == "number")
