"""Which option a reply commits to."""

import re
import string
from collections.abc import Sequence

from ttrl.answers import markup
from ttrl.answers.asked import Asked, content_words
from ttrl.answers.commitments import commitments
from ttrl.answers.prose import Role, stated_number
from ttrl.answers.values import parse_number, parse_quantity, unit_key

LETTERS = string.ascii_uppercase
_CYRILLIC = "АБВГДЕ"  # labels go by position: the third looks like a Latin B and means C
_LABEL = rf"[A-Za-z{_CYRILLIC}{_CYRILLIC.lower()}]"
_FILLER = re.compile(
    r"(?:(?:most likely|likely|probably|therefore|thus|clearly|definitely|indeed|then|approximately|actually"
    r"|(?:the )?(?:option|choice|letter|answer|(?:closest|nearest)(?: one)?)|"
    r"вариант)\b[\s,:]{0,4}|选项|[\s\-–>\"'“«:]){0,8}",
    re.IGNORECASE,
)
_LEADING = re.compile(rf"(?P<open>[(\[{{（<]\s?)?(?P<label>{_LABEL})(?![A-Za-zА-я\d_]|['’-]\w|\.[A-Za-z]\.)")
_SECOND_LABEL = re.compile(
    r"[)\]]?\s{0,2}(?:(?:,|/|&|,? ?\b(?:or|and|или|и)\b)\s{0,2}(?:[Oo]ption )?"
    r"(?P<bare>[A-ZА-Е])(?=\s?(?:[.,/)\n]|$|or\b|and\b|are\b))"
    r"|(?:,|/|\bor\b|\band\b)?\s{0,2}\((?P<wrapped>[A-ZА-Е])\)(?=\s?(?:[.,/(\n]|$|or\b|and\b|are\b)))"
)
_VERB = re.compile(r" {1,2}(?:is|was|would|seems|appears|because|since|as|matches|fits|has|best|and|or|but)\b")
_MENTION = re.compile(r"(?<![\w)])\(([A-ZА-Е])\)|\b(?:[Oo]ption|[Cc]hoice|[Aa]nswer|[Ll]etter) \(?([A-ZА-Е])\b")
_REJECTED_AFTER = re.compile(
    r"[^.,;\n]{0,30}?\b(?:is|are|was|seems|would be) (?:\w{1,12} )?"
    r"(?:incorrect|wrong|false|ruled out|unlikely|impossible)"
    r"|\)? (?:is not|isn't|does not|doesn't|cannot|can't)\b",
    re.IGNORECASE,
)
_REJECTED_BEFORE = re.compile(
    r"(?:\b(?:not|than|unlike|nor|neither|except|eliminate|rule out|instead of|compared (?:to|with)|no)|n't)"
    r" (?:be |an? |the |option |point )?$",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(r"\W{0,4}(?:therefore|thus|so|hence|in conclusion|overall|based on|given|considering)\b", re.I)
_AFFIRMED = re.compile(
    r"(?<![\w'])\(?([A-Z])\)?\*{0,2} is (?:the )?(?:correct|right|best)(?: answer| option| choice| one)?"
    r"(?= ?[.,!\n]|$| because)|(?<![A-Za-z])([A-Z]) ?(?:选?项)?(?:是正确|正确|符合题意)"
)
_PART_LABEL = re.compile(r"\W{0,3}([a-d])[.)]\W{0,3} (?!because|since|is )\w+ \w+ \w")  # "(a) First we find..."
# An option's text is not a mention where it is part of a longer number or of an expression.
_STARTS = r"(?<![\w.,/^√{-])(?<![+×/] )(?<!\d:)"
_ENDS = r"(?!\w|[.,:]\d|[/^√]| [+×/] )"


def label_index(label: str) -> int | None:
    """The position that a Latin or Cyrillic letter stands for."""
    for alphabet in (LETTERS, _CYRILLIC):
        if len(label.upper()) == 1 and label.upper() in alphabet:
            return alphabet.index(label.upper())
    return None


def _normal(text: str) -> str:
    return " ".join(markup.unwrap(text).casefold().split()).strip(" .。\"'")


def _pattern(option: str) -> re.Pattern[str]:
    if option in ("yes", "no"):  # not the "no" of "no cars"
        return re.compile(rf"\b{option}\b(?! \w)")
    return re.compile(rf"{_STARTS}{re.escape(re.sub('^(?:the|an?) (?!is )', '', option))}(?:e?s)?{_ENDS}")


class _Options:
    def __init__(self, choices: Sequence[str], asked: Asked) -> None:
        self.asked = asked
        self.count = len(choices)
        self.texts = [_normal(choice[: markup.SPAN]) for choice in choices]
        self.quantities = [parse_quantity(choice) for choice in choices]
        self.patterns = {
            index: _pattern(text)
            for index, text in enumerate(self.texts)
            # An option that is itself a letter is never searched for in prose.
            if text and label_index(text) is None and self.texts.index(text) == index
        }

    def labelled(self, label: str) -> int | None:
        index = label_index(label)
        return index if index is not None and index < self.count else None

    def equal_to(self, text: str) -> int | None:
        if (normal := _normal(text)) and normal in self.texts:
            return self.texts.index(normal)
        if not (given := parse_quantity(text)):
            return None
        same = [
            index
            for index, option in enumerate(self.quantities)
            if option and option[0] == given[0] and len({unit_key(option[1]), unit_key(given[1])} - {""}) < 2
        ]
        return same[0] if len(same) == 1 else None

    def leading(self, text: str) -> set[int] | None:
        """The options that `text` opens with: one, several for a hedge, or None if it opens with something else."""
        text = markup.unwrap(text)
        line = text.partition("\n")[0]
        if len(_normal(line)) > 1 and _normal(line) in self.texts:
            return {self.texts.index(_normal(line))}
        text = text[_FILLER.match(text).end() :]  # type: ignore[union-attr]
        match = _LEADING.match(text)
        if not match:
            return None
        label, rest = match["label"], text[match.end() :]
        index = self.labelled(label)
        alone = not rest.partition("\n")[0].strip(" .!)]}）>\"'")
        if index is None:
            named = self.equal_to(label) if alone else None
            return None if named is None else {named}
        if second := _SECOND_LABEL.match(rest):
            other = self.labelled(second["bare"] or second["wrapped"])
            if other is not None and self.texts[index] != (second["bare"] or second["wrapped"]).casefold():
                return {index, other}
        if _REJECTED_AFTER.match(rest) and not _normal(rest).lstrip(").: ").startswith(self.texts[index]):
            return None
        if match["open"] and re.match(r"\s?[)\]}）>]", rest) or alone or re.match(r"\s?[.):,;。，(–—]|\s-\s", rest):
            return {index}
        if label.islower() or match["open"] or re.match(r"\s?[=+<>/^×-]", rest):
            return None
        if label in "AIАВ" and not _VERB.match(rest):  # ordinary words too: the article, the pronoun, two Russian ones
            return {index} if _normal(rest).startswith(self.texts[index]) else None
        return {index}

    def mentioned(self, text: str) -> set[int]:
        """The options that `text` names without rejecting them: by label if it uses labels, else by their text."""
        text = markup.unwrap(text)
        labels = [(self.labelled(match[1] or match[2]), match) for match in _MENTION.finditer(text[: markup.SPAN])]
        if found := {index for index, match in labels if index is not None and not _rejected(match)}:
            return found
        found = self._named(text)
        if all(self.quantities) and (stated := stated_number(text, self.asked)) and stated.role >= Role.SUBJECT:
            valued = {
                index
                for index, option in enumerate(self.quantities)
                if option
                and option[0] == parse_number(stated.number)
                and (not option[1] or unit_key(option[1]).startswith(stated.unit))
            }
            return valued & found or (valued if len(valued) == 1 else set())
        if len(found) > 1 and not re.search(r"\bor\b", text):  # the others may be in a reason, or repeat the question
            found = self._named(markup.clauses(text)[0]) or found
            return {index for index in found if not self.asked.gave(self.texts[index])} or found
        return found

    def verdict(self, sentence: str) -> set[int] | None:
        """Yes or no, from a sentence that repeats the question word for word, with or without a "not"."""
        if sorted(self.texts) != ["no", "yes"] or len(self.asked.words) < 2 or sentence.endswith("?"):
            return None
        words = content_words(re.sub(r"^Based on [^,]*, ", "", markup.conclusion(sentence) or sentence))
        if [word for word in words if word != "not"] != self.asked.words:
            return None
        return {self.texts.index("no" if "not" in words else "yes")}

    def _named(self, text: str) -> set[int]:
        normal = _normal(text[: markup.EDGE])
        hits = [(index, match) for index, pattern in self.patterns.items() for match in pattern.finditer(normal)][:200]
        return {
            index
            for index, match in hits
            if not _rejected(match)
            and not any(other != index and m.start() <= match.start() and match.end() <= m.end() for other, m in hits)
        }


def _rejected(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - 30) : match.start()]
    return bool(_REJECTED_BEFORE.search(before) or _REJECTED_AFTER.match(match.string, match.end()))


def read_choice(text: str, choices: Sequence[str], asked: Asked, cut_off: bool) -> str | None:
    options = _Options(choices, asked)
    found = _explicit(text, options)
    if found is None:
        found = _implicit(text, options, cut_off)
    return LETTERS[min(found)] if found and len(found) == 1 else None


def _explicit(text: str, options: _Options) -> set[int] | None:
    def is_option(statement: str) -> bool:
        if _MENTION.search(statement):
            return True
        return (
            options.leading(statement) is not None
            or options.equal_to(re.sub("^(?:an?|the) ", "", statement)) is not None
        )

    affirmed = [
        (match.start(), index)
        for match in _AFFIRMED.finditer(text, max(0, len(text) - markup.EDGE))
        if (index := options.labelled(match[1] or match[2])) is not None
    ]
    for commitment in commitments(text, is_option):
        if affirmed and affirmed[-1][0] > commitment.start + 12:
            break
        statement = commitment.statement
        if (found := options.leading(commitment.text)) is not None:
            return found
        if (index := options.equal_to(statement)) is not None:
            return {index}
        if markup.refuses(statement) or re.match(r"(?:none|neither|not (?:among|listed|in))\b", statement, re.I):
            return options.mentioned(statement.partition(" but ")[2])
        if found := options.mentioned(statement):
            return found
        if commitment.boxed:  # a value that is no option, unless the words after the box name one
            return options.mentioned(text[commitment.end : commitment.end + markup.SPAN])
    return {index for _, index in affirmed} or None


def _implicit(text: str, options: _Options, cut_off: bool) -> set[int] | None:
    opening, closing = markup.sentences(text[: markup.EDGE]), markup.sentences(text[-markup.EDGE :])
    if not opening or not closing:
        return None
    if len(text) <= markup.SPAN and not cut_off and (index := options.equal_to(text)) is not None and len(text) > 2:
        return options.leading(text) or {index}
    heads = [
        options.leading(line) for line in text[: markup.EDGE].splitlines()[:60] if re.match(r"\W{0,4}\w[.):]", line)
    ]
    lists_options = len({min(head) for head in heads if head}) > 1

    if not cut_off and len(opening) > 1:
        if not lists_options and (found := options.leading(closing[-1])) and len(closing[-1]) < 8:
            return found
        for number in reversed(range(len(closing))):
            if _CONCLUSION.match(closing[number]):
                statement = " ".join(closing[number : number + 1 + closing[number].endswith(":")])
                if markup.refuses(statement):
                    return None
                if len(found := options.mentioned(statement)) == 1:
                    return found
    part = _PART_LABEL.match(text)
    is_part_label = part and label_index(part[1]) not in options.mentioned(" ".join(opening[:2]))
    if not lists_options and not is_part_label and (found := options.leading(text[: markup.SPAN])) is not None:
        return found
    if (index := options.equal_to(opening[0])) is not None and not lists_options:
        return {index}
    if cut_off or markup.refuses(opening[0]) or markup.refuses(closing[-1]):
        return None
    for statement in (opening[0], closing[-1]):
        if lists_options and options.leading(statement) or statement.endswith("?"):
            continue
        if len(found := options.mentioned(statement) or options.verdict(statement) or set()) == 1:
            return found
        if not found and (last := re.search(r"(?:\bis|\bbe|\bit's|:) \(?([A-Z])\)?[.!]?$", markup.unwrap(statement))):
            return None if (index := options.labelled(last[1])) is None else {index}
    bold = {index for span in markup.bold_spans(text[-markup.EDGE :]) for index in options.leading(span) or ()}
    return bold if bold and not is_part_label else None
