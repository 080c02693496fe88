"""Where a reply says outright what its answer is: boxes, labels such as "Answer:", and cues such as "the answer is"."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ttrl.answers import markup
from ttrl.answers.values import parse_number

MAX_COMMITMENTS = 64  # the last ones; a reply that loops makes thousands
_LONGEST = 2000

_CUE = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s{0,3}\{)"
    r"|(?P<label><answer>"
    r"|\b(?:answer|ответ|отговор|одговор|odgovor|antwort|réponse|respuesta|risposta|odpowiedź|válasz)"
    r"""[*_"' ]{0,5}[:：=]|(?:الإجابة|الجواب)\s?:|^#{1,4} ?(?:final )?answer\b|^#### (?=-?\d)|\bfinal answer is\b"""
    r"|^\*\*(?:final )?answer\*\*$|(?:答案?|正确选项)\s?[:：]|【答案】)"
    r"|\b(?:answers?\b(?: (?:to|for|from|among|that|which|based|here|choice|option)\b[^.\n:]{0,80}?)?"
    r"|(?:correct|right|best|final|closest|nearest|likely|appropriate|accurate|suitable|my)"
    r" (?:option|choice|match|letter)(?: letter)?\b(?: (?:to|for|from|among|that|which|based|here)\b[^.\n:]{0,80}?)?"
    r"|(?:but|however,?) the (?:closest|nearest)(?: one| value)?)"
    r"[*_]{0,2},? (?:is|are|would be|should be|must be|will be|(?:seems|appears) to be)\b"
    r"|\b(?:correct|final|best|selected|my) (?:option|choice)(?: letter)?[*_ ]{0,3}:"
    r"|\b(?:I|we)(?:'d|'ll| would| will)? (?:choose|select|pick|go with)\b|(?:отговорът|ответ) (?:е|это)\b"
    r"|(?:答案|(?<!错误)(?<!错误的)(?<!不正确的)选项|(?<!不)(?:正确|符合题意)的)(?:应该?|就)?[是为]"
    r"|(?<![不果若])(?<!不[能应该])选择?(?=(?:选项)?[\s:：(（*]{0,3}[A-Z])",
    re.IGNORECASE | re.MULTILINE,
)
_SUPPOSED = re.compile(
    r"\b(?:incorrect|wrong|if|whether|suppose|assume|unless|(?:check|verify|confirm)(?:ing)?) (?:\w{1,12} ){0,2}$", re.I
)
_BY_THE_WAY = re.compile(r"\b(?:if\b.*\b(?:were|was|had)|otherwise|(?-i:Note)|unless)\b[^.\n]*$", re.IGNORECASE)
# Says how good the answer is, or how it was found.
_APPRAISAL = re.compile(
    r"(?:(?:\w{2,12}ly|indeed|also|still|thus|therefore) )?(?:(?:in)?correct|consistent|reasonable|plausible|valid"
    r"|unique|accurate|sensible|confirmed|verified|(?:\w{2,12}ed|found|given) (?:by|on|from|to|in|as|using))\b",
    re.IGNORECASE,
)
_WORKING = re.compile(r"\W{0,4}\n\W{0,4}(?:1[.)] +\S|step 1)", re.IGNORECASE)  # "How I got the answer:", then steps
_JOINS = re.compile(r"[,;，、和或]|\b(?:and|or|q?quad)\b")
_MOVES_ON = re.compile(
    r"[.!?。]\s|\b(?:so|thus|then|hence|therefore|which|gives?|giving|final|total|but|however|not|correct)\b", re.I
)


@dataclass(frozen=True)
class Commitment:
    text: str  # a box's content, or what follows a cue
    start: int
    end: int
    boxed: bool = False
    explicit: bool = False  # a box or "Answer:", as against "the answer is"

    @property
    def statement(self) -> str:
        if self.boxed:
            return self.text
        return next((sentence for sentence in markup.sentences(self.text) if markup.unwrap(sentence)), "")


def commitments(text: str, is_value: Callable[[str], bool]) -> Iterator[Commitment]:
    """Last first, without remarks.

    Once a reply has committed, "the answer is X" is a remark unless X `is_value` or the reply has had second thoughts.
    """
    found = _join_boxes(text, _find(text))

    def is_firm(commitment: Commitment) -> bool:
        lead_in = text[max(0, commitment.start - 80) : commitment.start]
        return commitment.explicit or (not _BY_THE_WAY.search(lead_in) and is_value(commitment.statement))

    settled = next((commitment.end for commitment in reversed(found) if is_firm(commitment)), len(text))
    for commitment in reversed(found):
        since = text[max(settled, commitment.start - markup.SPAN) : commitment.end]
        if commitment.start < settled or markup.thinks_again(since):
            yield commitment


def _find(text: str) -> Iterator[Commitment]:
    for cue in deque(_CUE.finditer(text), maxlen=MAX_COMMITMENTS):
        after = text[cue.end() : cue.end() + _LONGEST]
        if cue["box"]:
            if (length := _closing_brace(after)) and (content := after[:length].strip()):
                yield Commitment(content, cue.start(), cue.end() + length + 1, boxed=True, explicit=True)
        elif not _SUPPOSED.search(text[max(0, cue.start() - 40) : cue.start()]) and not _WORKING.match(after):
            after = after.partition("</answer>")[0].lstrip(" \t\n:：")
            after = re.sub(r"^[*_]{1,3}[:\s]+", "", after)  # emphasis that closes the cue
            is_whole_reply = cue.start() < 5 and len(text) < 40
            if cue["label"] or is_whole_reply or not _APPRAISAL.match(after):
                yield Commitment(after, cue.start(), cue.end(), explicit=bool(cue["label"]))


def _closing_brace(text: str) -> int | None:
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return match.start()
    return None


def _repeats(first: str, second: str) -> bool:
    return first == second or parse_number(first) == parse_number(second) is not None


def _join_boxes(text: str, found: Iterator[Commitment]) -> list[Commitment]:
    """Boxes that one sentence lists are one answer."""
    joined: list[Commitment] = []
    for commitment in found:
        if joined and joined[-1].boxed and commitment.boxed and not _repeats(joined[-1].text, commitment.text):
            gap = text[joined[-1].end : commitment.start]
            if len(gap) <= 40 and _JOINS.search(gap) and not (_MOVES_ON.search(gap) or markup.thinks_again(gap)):
                joined[-1] = replace(joined[-1], text=f"{joined[-1].text}, {commitment.text}", end=commitment.end)
                continue
        joined.append(commitment)
    return joined
