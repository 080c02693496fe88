"""Whether an open question wants a number. Its gold answer has no say, as the kind shapes the prompt and the vote."""

import re

from ttrl.answers.markup import without_quotations

_MENTIONS_A_COUNT = re.compile(r"\bhow (?:many|much)\b|\bnumber of\b|^[^\d]{0,30}\d+ ?[-+*/×÷x] ?\d[^a-z]*$", re.I)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_QUANTITY = r"(?:[\w-]+ ){0,2}?(?:year|number|value|integer|digit|percent|age|amount|factor|fraction)"
_THING = r"(?:name|colou?r|label|title|category|type|kind|shape|country|city|month|day|trend|relationship|unit)s?"
# The words that open a clause say what it asks for, whatever it goes on to mention.
_ASKS = re.compile(
    r"(?:^\W*|[,:;] )(?:(?:in|on|at|for|of|from|to|by|during|between|and|so|then) )?(?:"
    rf"(?P<number>how (?:many|much)|(?:which|what) (?:{_QUANTITY}s?\b(?! of)|number|value|\$?[a-z](?=[ $]))"
    r"|(?:which is|identify|name) the (?:\w+ )?number of)"
    rf"|(?:which|who|whom|whose|where|why|name|identify|describe|how (?:does|do|did|has)|what {_THING}"
    rf"|what(?: is| was| are|'s) the (?:{_THING}|[\w -]{{1,40}}? (?:with|that has|having) the \w+ number of)"
    r"|what (?!is|was|are|were|will|would|do|did)[\w -]{1,40}? (?:has|had|have|shows?) the \w+ number of"
    r")|(?:(?:is|are|was|were|does|do|did|has|have)(?! you)))\b",
    re.IGNORECASE,
)
_BEGINS_TO_ASK = re.compile(r"\b(?:what|how|find|compute|calculate|determine|count)\b", re.IGNORECASE)
_ASKS_AGAIN = re.compile(r", (?:and )?what (?:is|was)\b", re.IGNORECASE)


def asks_for_a_number(text: str) -> bool:
    text = without_quotations(text)
    if not _MENTIONS_A_COUNT.search(text):
        return False
    sentences = _SENTENCE_END.split(text)
    if any(sentence.lower().startswith(("how many", "how much")) for sentence in sentences):
        return True
    asking = next((sentence for sentence in reversed(sentences) if sentence.endswith("?")), sentences[-1])
    clauses = list(_ASKS.finditer(asking))
    if any(clause["number"] for clause in clauses) or not clauses:
        return True
    # "..., which is odd" only adds to a question that has begun, and "Which bar is red, and what is..." goes on.
    before, after = asking[: clauses[0].start()], asking[clauses[0].end() :]
    is_an_aside = bool(before) and (not asking.endswith("?") or bool(_BEGINS_TO_ASK.search(before)))
    return is_an_aside or bool(_ASKS_AGAIN.search(after))
