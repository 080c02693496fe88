"""The parts of a reply in which a model commits: boxes, answer cues, bold text, sentences.

Every pattern here and in the readers has bounded look-around, so reading takes time linear in the reply's length.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

MAX_COMMITMENTS = 64  # the last ones; a reply that loops makes thousands
SPAN = 600

_THINK_OPEN = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_THINK_CLOSE = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_END_TOKEN = re.compile(r"</s>|<\|[a-z_]{1,20}\|>|<end_of_(?:turn|utterance)>")
_COMMITMENT = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s{0,3}\{)|<answer>"
    r"|(?P<label>\b(?:answer|ответ|отговор|одговор|odgovor|antwort|réponse|respuesta|risposta|odpowiedź|válasz)"
    r"""[*_"' ]{0,5}[:：=]|答案\s?[:：是为]{1,2}|故选|(?:الإجابة|الجواب)\s?:"""
    r"""|^#{1,4} ?(?:final )?answer\b|^#### (?=-?\d))"""
    r"|\b(?:answers?\b(?: (?:to|for|from|among|that|which|based|here|choice|option)\b[^.\n:]{0,80}?)?"
    r"|(?:correct|right|best|final|closest|likely|appropriate|accurate|suitable|my) (?:option|choice|match|letter)\b"
    r"(?: (?:to|for|from|among|that|which|based|here)\b[^.\n:]{0,80}?)?)"
    r"[*_]{0,2},? (?:is|are|would be|should be|must be|will be|(?:seems|appears) to be)\b"
    r"|\b(?:correct|final|best|selected|my) (?:option|choice)[*_ ]{0,3}:"
    r"|\b(?:I|we)(?:'d|'ll| would| will)? (?:choose|select|pick|go with)\b|(?:отговорът|ответ) (?:е|это)\b",
    re.IGNORECASE | re.MULTILINE,
)
_WRONG_BEFORE = re.compile(r"\b(?:incorrect|wrong|if|whether|suppose|assume|unless) (?:\w{1,12} ){0,2}$", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)\s+|\n|(?<=。)")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox|bf|rm)\s?\{([^{}]{0,200})\}")
_REFUSAL = re.compile(
    r"\b(?:(?:can(?:not|'t|’t| not)|could(?: not|n't)|unable to|not able to|impossible to|not possible to|no way to"
    r"|difficult to|hard to|not (?:sufficient|enough)(?: \w{1,12})? to) (?:\w{1,15} ){0,2}?"
    r"(?:determin|tell|say|answer|identif|decid|provid|assist|help|see|know|mak|choos|select|view|solv)"
    r"|I(?: am|'m|’m) (?:sorry|not sure|unsure)|I (?:do not|don't|don’t) know|I apologi[sz]e)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Commitment:
    text: str  # a box's content, or what follows a cue
    start: int
    boxed: bool = False
    labelled: bool = False  # "Answer:", as against "the answer is"


def visible_text(reply: str) -> str:
    """The reply without its thinking and its end-of-turn tokens."""
    closings = deque(_THINK_CLOSE.finditer(reply), maxlen=1)
    text = reply[closings[0].end() :] if closings else reply
    return _END_TOKEN.sub("", _THINK_OPEN.split(text, maxsplit=1)[0]).replace("\r\n", "\n").strip()


def commitments(text: str) -> Iterator[Commitment]:
    """Last first."""
    for match in reversed(deque(_COMMITMENT.finditer(text), maxlen=MAX_COMMITMENTS)):
        after = text[match.end() : match.end() + SPAN]
        if match["box"]:
            if content := _until_closing_brace(after):
                yield Commitment(content, match.start(), boxed=True)
        elif not _WRONG_BEFORE.search(text[max(0, match.start() - 40) : match.start()]):
            after = after.partition("</answer>")[0].lstrip(" \t\n:：*_")
            yield Commitment(after, match.start(), labelled=bool(match["label"]) or match[0] == "<answer>")


def _until_closing_brace(text: str) -> str | None:
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[: match.start()].strip()
    return None


def unwrap(text: str) -> str:
    """Without emphasis, maths delimiters and text commands."""
    text = _TEXT_COMMAND.sub(r"\1", _TEXT_COMMAND.sub(r"\1", text))
    return re.sub(r"\\[ ,;!]|\\q?quad|~", " ", re.sub(r"[*`]|\\?\$|\\[()\[\]]", "", text)).strip()


def bold_spans(text: str) -> list[str]:
    return _BOLD.findall(text)


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def refuses(text: str) -> bool:
    return bool(_REFUSAL.search(text))


def looks_cut_off(text: str) -> bool:
    """A long reply that stops in mid-sentence, for callers that do not know whether it hit the token limit."""
    if len(text) <= 300 or text[-1] in ".!?。*$":
        return False
    line = text.rpartition("\n")[2]
    return len(line) > 40 or line.count("$") % 2 == 1 and line[0] != "$" or bool(re.match(r"\d+\. ", line))
