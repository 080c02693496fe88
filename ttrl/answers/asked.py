"""What the question tells a reader about the reply."""

import re

from ttrl.answers import markup
from ttrl.answers.values import NUMBER, plain_maths, value_of

_COMMON = (
    "a an the of in on at to for by from with and or as is are was were be been do does did has have had will would "
    "there this that these those it its what which who where when how many much find shown image picture figure than"
)
_STOP_WORDS = frozenset(_COMMON.split())
_QUANTITIES = "number|value|sum|total|difference|average|mean|median|ratio|percent|percentage|year|length|area|angle"
_ASKS_QUANTITY = re.compile(
    rf"\bhow (?:many|much|long|old|far|tall)\b|\b(?:wh(?:at|ich)|find)(?:'s| is| was)?(?: the(?: \w+)?)? "
    rf"(?:{_QUANTITIES})\b|^(?:count|calculate|compute)\b",
    re.IGNORECASE,
)
_ASKS_NAME = re.compile(
    r"\b(?:who|whose)\b|\bwhich\b|\bwhat (?!is|are|was|were|will|would|do)\w+ (?:has|have|had)\b"
    r"|^(?:name|is|are|was|were|does|do|did)\b",
    re.IGNORECASE,
)
_COUNTED = re.compile(r"\bhow many (?:of the )?(.+?) (?:is|are|was|were|do|does|did|ha\w+|can|will|in|on)\b", re.I)


def content_words(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.casefold()) if word not in _STOP_WORDS]


class Asked:
    def __init__(self, question: str | None) -> None:
        self.text = (question or "")[-markup.EDGE :]
        sentences = markup.sentences(markup.without_quotations(self.text)) or [""]
        request = next((sentence for sentence in reversed(sentences) if "?" in sentence), sentences[-1])
        self.numbers = {value_of(match) for match in NUMBER.finditer(plain_maths(self.text))}
        self._joined = f" {' '.join(content_words(self.text))} "
        self.words = content_words(request.partition("?")[0])
        self.counted = set(content_words(counted[1])) if (counted := _COUNTED.search(request)) else set()
        self.wants_year = bool(
            re.search(r"\b(?:wh(?:at|ich)(?: is| was)?(?: the)? year|^when (?:did|was))\b", request, re.I)
        )
        self.wants_quantity = bool(_ASKS_QUANTITY.search(request))
        self.wants_name = not self.wants_quantity and bool(_ASKS_NAME.match(re.sub(r"^.*, |^[Ii]n ", "", request)))

    def share_repeated(self, sentence: str) -> float:
        """How much of the request `sentence` repeats, as a sentence that answers it does."""
        return len(set(self.words) & set(content_words(sentence))) / len(set(self.words)) if self.words else 0.0

    def stated(self, words: str, number: str) -> bool:
        """Whether the question has `number` after the same word, as "the radius is 5" and "of radius 5" do."""
        named = content_words(words)[-1:]
        return bool(named) and f" {' '.join(named + content_words(number))} " in self._joined

    def gave(self, phrase: str) -> bool:
        """Whether `phrase` holds words of the question and nothing new."""
        words = set(content_words(phrase))
        return bool(words) and words <= set(self._joined.split())
