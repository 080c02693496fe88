"""The built-in voters: questions and their candidates in, a log-score for each candidate out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy

from ttrl.data.types import Question
from ttrl.models.paths import STANDARD
from ttrl.models.prompts import Chat
from ttrl.rewards.combine import (
    BLANK,
    CAPTION,
    LEAST_CAPTIONS,
    LEAST_NEIGHBOURHOOD,
    LEAST_REPEATS,
    NAMES,
    NEIGHBOURS,
    WORDINGS,
)
from ttrl.rewards.panel import Candidates, Panel, Scores, Voter, voter
from ttrl.rollouts.wording import (
    ANSWER_CUE,
    BY_NAME,
    OTHER_WORDINGS,
    OptionPrompt,
    caption_prompt,
    named_prompt,
    option_prompt,
    suits_names,
)


def _by_name(panel: Panel, question: Question) -> OptionPrompt:
    # The instruction for a lettered list would not suit names.
    wording = panel.wording if panel.wording.by_name(question) else replace(BY_NAME, system=panel.wording.system)
    return option_prompt(panel.policy.engine.prompter, wording, question)


def _is_lettered(panel: Panel, question: Question) -> bool:
    return bool(question.images) and not panel.wording.by_name(question) and suits_names(question)


@voter(on_open=False, applies=_is_lettered, needs="ranks", takes_panel=True)
def names(questions: Sequence[Question], candidates: Candidates, panel: Panel) -> Scores:
    """Each option as the whole reply, for a question that is asked by letter."""
    results = [panel.policy.rank(question, _by_name(panel, question)) for question in questions]
    return (result() for result in results)


def _has_captions(panel: Panel, question: Question) -> bool:
    has_names = panel.wording.by_name(question) or panel.asks(NAMES, question)
    return bool(question.images) and has_names and panel.repeats[question.text] >= LEAST_CAPTIONS


@voter(on_open=False, applies=_has_captions, needs="ranks", takes_panel=True)
def caption(questions: Sequence[Question], candidates: Candidates, panel: Panel) -> Scores:
    """Each option as the subject of a caption, less the same on blank pictures."""
    prompts = {q: caption_prompt(panel.policy.engine.prompter, q, panel.wording.system) for q in questions}
    results = {question: panel.policy.rank(question, prompt) for question, prompt in prompts.items()}
    return (result() - panel.on_blanks(q, prompts[q], [STANDARD]) for q, result in results.items())


def _has_a_blank(panel: Panel, question: Question) -> bool:
    # A question of its own may hold the answer in its words, and the blank picture would take that out too.
    is_repeated = panel.repeats[question.text] >= min(LEAST_REPEATS, panel.repeats.total())
    return bool(question.images) and (panel.asks(NAMES, question) or (panel.wording.by_name(question) and is_repeated))


@voter(on_open=False, applies=_has_a_blank, needs="ranks", takes_panel=True)
def blank(questions: Sequence[Question], candidates: Candidates, panel: Panel) -> Scores:
    """What each name scores without the picture, which is taken out: contextual calibration."""
    for question in questions:
        paths = [STANDARD] if panel.asks(NAMES, question) else panel.paths(question)
        yield panel.on_blanks(question, _by_name(panel, question), paths)


def _has_neighbours(panel: Panel, question: Question) -> bool:
    return bool(question.images) and suits_names(question) and panel.repeats[question.text] >= LEAST_NEIGHBOURHOOD


@voter(on_open=False, applies=_has_neighbours, needs="embeds", takes_panel=True)
def neighbours(questions: Sequence[Question], candidates: Candidates, panel: Panel) -> Scores:
    """How each photo looks to the vision tower, for label propagation."""
    return map(panel.policy.engine.embed, questions)


def _reworded(panel: Panel, question: Question) -> list[Chat]:
    """A template that opens a thinking block leaves it only for a cue."""
    wording, least = (
        replace(BY_NAME, system=panel.wording.system),
        ANSWER_CUE * panel.policy.engine.prompter.opens_think_block,
    )
    return [
        replace(replace(wording, instruction=line).chat(question), prefill=cue or least) for line, cue in OTHER_WORDINGS
    ]


def _can_be_reworded(panel: Panel, question: Question) -> bool:
    return question.is_open or (not panel.has_open and suits_names(question))


@voter(applies=_can_be_reworded, proposes=_reworded, needs="ranks", takes_panel=True)
def wordings(questions: Sequence[Question], candidates: Candidates, panel: Panel) -> Scores:
    """Each candidate as the whole reply, with the question put in other ways."""
    rank, prompter = panel.policy.rank, panel.policy.engine.prompter
    results = [[rank(q, named_prompt(prompter, chat, q)) for chat in _reworded(panel, q)] for q in questions]
    return (numpy.mean([result() for result in some], axis=0) for some in results)


VOTERS: dict[str, Voter] = {NAMES: names, CAPTION: caption, BLANK: blank, NEIGHBOURS: neighbours, WORDINGS: wordings}
