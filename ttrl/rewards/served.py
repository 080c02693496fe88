"""A model behind an OpenAI-compatible server, as a voter. It is asked for text, which every such server gives."""

import base64
import io
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from ttrl.answers.choices import LETTERS
from ttrl.answers.equality import loosely
from ttrl.answers.extract import extract_answer
from ttrl.answers.markup import visible_text
from ttrl.data.images import Picture, UnreadableImage
from ttrl.data.types import MAX_NAME_CHARACTERS, NONE_OF_THESE, Question
from ttrl.predictions import name_of, option_named
from ttrl.rewards.panel import Candidates
from ttrl.rollouts.policy import read_reply
from ttrl.rollouts.vllm import client_for
from ttrl.rollouts.wording import Wording, spoken, suits_names

KEY_VARIABLE = "TTRL_TEACHER_API_KEY"
RETRY_SECONDS = (0.5, 2.0, 8.0)
_LONGEST_WAIT, _SECONDS_FOR_A_REPLY = 60.0, 300
_IN_FLIGHT = 8
_FAILURES_IN_A_ROW = 2 * _IN_FLIGHT  # after these, a question gets one try, until one succeeds
_PIXELS = 1_003_520
logger = logging.getLogger(__name__)


class ServedVoter:
    def __init__(self, url: str, model: str, lost: dict[str, str]) -> None:
        self._client = client_for(
            url, os.environ.get(KEY_VARIABLE), timeout=httpx.Timeout(_SECONDS_FOR_A_REPLY, connect=10)
        )
        base = self._client.base_url
        path = base.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = base.copy_with(path=f"{path}/chat/completions", query=httpx.URL(url).query or None)
        self._model, self._lost, self._failures = model, lost, 0
        self._problems: set[str] = set()

    def close(self) -> None:
        self._client.close()

    def __call__(self, questions: Sequence[Question], candidates: Candidates) -> list[str | None]:
        threads = ThreadPoolExecutor(_IN_FLIGHT)
        try:
            return list(threads.map(self._ask, questions))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _ask(self, question: Question) -> str | None:
        try:
            images = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in question.images]
        except UnreadableImage as error:
            self._lost[question.id] = str(error)
            return None
        by_name = bool(question.choices) and suits_names(question)
        names = "; ".join(map(spoken, [*question.choices, *[NONE_OF_THESE] * bool(question.otherwise)]))
        text = (
            f"{question.text}\nReply with exactly one of these: {names}."
            if by_name
            else Wording().chat(question).turns[0]
        )
        message = {"role": "user", "content": [*images, {"type": "text", "text": text}]}
        reply = visible_text(
            self._complete({"model": self._model, "messages": [message], "temperature": 0, "max_tokens": 512})
        )
        if not question.choices:
            return read_reply(Wording(), question, reply, 0, False)
        return reply and _option_in(question, reply) or None

    def _complete(self, body: dict[str, Any]) -> str:
        """Empty if the server fails. Its own words are not shown, as they may quote a key."""
        for wait in (*RETRY_SECONDS * (self._failures < _FAILURES_IN_A_ROW), None):
            try:
                response = self._client.post(self._url, json=body)
                problem = f"status {response.status_code}"
                if response.is_success:
                    text, self._failures = response.json()["choices"][0]["message"]["content"], 0
                    return text if isinstance(text, str) else ""
                if response.status_code < 500 and response.status_code not in (408, 429):
                    break
                asked = response.headers.get("Retry-After", "")
                wait = wait and (min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait)
            except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                problem = type(error).__name__
            time.sleep(wait or 0)
        self._failures += 1
        if problem not in self._problems:
            self._problems.add(problem)
            logger.warning("The teacher's server failed (%s). Such a question goes without its vote.", problem)
        return ""


def _option_in(question: Question, reply: str) -> str | None:
    """The text of the option that a reply commits to."""
    letter = option_named(question, reply[:MAX_NAME_CHARACTERS])
    if not letter and len(question.choices) <= len(LETTERS):
        letter = extract_answer(reply, [spoken(choice) for choice in question.choices], question=question.text)
    if not letter:
        words = f" {' '.join(re.split(r'[ ,.;:!*]+', loosely(reply)))} "
        named = [choice for choice in question.choices if f" {loosely(choice)} " in words]
        longest = max(named, key=len, default="")
        return longest if longest and all(loosely(name) in loosely(longest) for name in named) else None
    return name_of(question, letter)


def _data_url(picture: Picture) -> str:
    """Encoded anew, so that no metadata goes with it."""
    buffer = io.BytesIO()
    picture.load(_PIXELS).save(buffer, "JPEG", quality=92)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
