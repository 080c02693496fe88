"""The surface of a reply: thinking, emphasis, sentences, and the wording of refusals and conclusions.

Every pattern here and in the readers has bounded look-around, so reading takes time linear in the reply's length.
"""

import re
from collections import deque

SPAN = 600
EDGE = 1500  # without a cue, a reply commits at its start or at its end

_THINK_OPEN = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_THINK_CLOSE = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_END_TOKEN = re.compile(r"</s>|<\|[a-z_]{1,20}\|>|<end_of_(?:turn|utterance)>")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_FULL_WIDTH = {code: code - 0xFEE0 for code in (*range(ord("Ａ"), ord("Ｚ") + 1), *range(ord("０"), ord("９") + 1))}
_SENTENCE_END = re.compile(
    r"(?<=[.?])(?<!\b[A-Z]\.)(?<!\b(?:St|Mt|Dr|Mr|Ms|vs)\.)\s+|(?<=[^\W\d]{2}!)\s+|(?<=[^\\]!) (?=[A-Z])|\n|(?<=。)"
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|instead|rather|mistake|correction|sorry|oops|hmm|reconsider\w*|second thoughts?)\b|\bno[,.]",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(
    r"\W{0,4}(?:(?:therefore|thus|so|hence|finally|overall|in (?:conclusion|total|summary)|this means(?: that)?)\b"
    r"|因此|所以)[,，:]? ?",
    re.IGNORECASE,
)
_REASON = re.compile(
    r",? (?=(?:because|since)\b)|, (?=(?:as|which|with|while|whereas|where|(?:al)?though|but|followed|compared)\b)"
)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox|bf|rm)\s?\{([^{}]{0,200})\}")
_REFUSAL = re.compile(
    r"\b(?:(?:can(?:not|'t|’t| not)|could(?: not|n't)|unable to|not able to|impossible to|not possible to|no way to"
    r"|difficult to|hard to|not (?:sufficient|enough)(?: \w{1,12})? to) (?:\w{1,15} ){0,2}?"
    r"(?:determin|tell|say|answer|identif|decid|provid|assist|help|see|know|mak|choos|select|view|solv|calculat|estimat)"
    r"|(?:not|n't) (?:provide|include|contain|have|give) (?:\w{1,15} ){0,3}?(?:information|context|data)"
    r"|(?:not enough|insufficient|no) (?:information|context)|please provide|^(?:unclear|not (?:clear|known))\W*$"
    r"|I(?: am|'m|’m) (?:sorry|not sure|unsure)|I (?:do not|don't|don’t) know|I apologi[sz]e)",
    re.IGNORECASE,
)


def visible_text(reply: str) -> str:
    """The reply without its thinking and its end-of-turn tokens."""
    closings = deque(_THINK_CLOSE.finditer(reply), maxlen=1)
    text = reply[closings[0].end() :] if closings else reply
    text = _END_TOKEN.sub("", _THINK_OPEN.split(text, maxsplit=1)[0])
    return text.replace("\r\n", "\n").translate(_FULL_WIDTH).strip()


def unwrap(text: str) -> str:
    """Without emphasis, maths delimiters and text commands."""
    text = _TEXT_COMMAND.sub(r"\1", _TEXT_COMMAND.sub(r"\1", text))
    return re.sub(r"\\[ ,;!]|\\q?quad|~", " ", re.sub(r"[*`]|\\?\$|\\[()\[\]]", "", text)).strip()


def without_quotations(question: str) -> str:
    """A question that is quoted is not the one that is asked, unless nothing follows it."""
    return re.sub(r"""(?<!\w)["“'‘][^"“”‘\n]{1,300}\?["”'’](?=\W*\w)""", "", question)


def bold_spans(text: str) -> list[str]:
    return _BOLD.findall(text)


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def refuses(text: str) -> bool:
    return bool(_REFUSAL.search(text))


def thinks_again(text: str) -> bool:
    return bool(_SECOND_THOUGHT.search(text))


def after_refusal(statement: str) -> str:
    """What is left to read: all of a statement, nothing of a refusal, and the X of "hard to say, but X"."""
    if not (refusal := _REFUSAL.search(statement)):
        return statement
    rest = statement[refusal.end() :].partition(" but ")[2]
    return "" if refuses(rest) else rest


def conclusion(sentence: str) -> str | None:
    """What follows the "Therefore" of a sentence that opens so."""
    match = _CONCLUSION.match(sentence)
    return sentence[match.end() :] if match else None


def clauses(sentence: str) -> list[str]:
    """The main clause, then each reason or aside that trails it."""
    return _REASON.split(sentence)


def looks_cut_off(text: str) -> bool:
    """A long reply that stops in mid-sentence, for callers that do not know whether it hit the token limit."""
    if len(text) <= 300 or text[-1] in ".!?。*$":
        return False
    line = text.rpartition("\n")[2]
    in_prose = len(line) > 40 or bool(re.search(r"(?: [a-z]+){4}$", line))
    return in_prose or line.count("$") % 2 == 1 and line[0] != "$" or bool(re.match(r"\d+\. ", line))
