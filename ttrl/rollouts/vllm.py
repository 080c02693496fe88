"""The vLLM engine: a client of its server API, so the server may live in another environment or on other machines."""

import base64
import contextlib
import io
import os
import secrets
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
from cachetools import LRUCache, cachedmethod

from ttrl.data.images import Picture
from ttrl.errors import UserError
from ttrl.models.paths import STANDARD
from ttrl.models.prompts import Chat, Prompter
from ttrl.rollouts.types import Offers, Ranking, Reply, Request
from ttrl.rollouts.vllm_server import server_flags, survives_template
from ttrl.rollouts.wording import TokenIds

IN_FLIGHT = 128
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_SECONDS_FOR_A_REPLY = 1800
_MOST_TOKEN_IDS = 128  # whose log-probabilities one request may ask for
_COMPLETIONS = "/v1/chat/completions"


def client_for(url: str, key: str | None, **options: Any) -> httpx.Client:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise UserError("A server's address is a URL, such as http://127.0.0.1:8000.")
    is_local = address.host in ("127.0.0.1", "localhost", "::1")  # no proxy for this machine
    return httpx.Client(
        base_url=address, headers={"Authorization": f"Bearer {key}"} if key else {}, trust_env=not is_local, **options
    )


class VllmEngine:
    # It keeps one KV cache for each attention module, and returns neither whole distributions nor image features.
    offers = Offers(reuses_layers=False, measures_certainty=False, ranks=True)

    def __init__(self, url: str, model_name: str, prompter: Prompter) -> None:
        self.prompter = prompter
        options = {
            "timeout": httpx.Timeout(_SECONDS_FOR_A_REPLY, connect=10),
            "limits": httpx.Limits(max_connections=IN_FLIGHT),
        }
        self._client = client_for(url.rstrip("/").removesuffix("/v1"), os.environ.get("VLLM_API_KEY"), **options)
        self._url = self._client.base_url.copy_with(userinfo=b"", query=None)  # fit to be shown
        self._images: LRUCache[str, str] = LRUCache(256 << 20, len)
        self._lock = threading.Condition()
        self._adapter: str | None = None
        self._base = self._find_model(model_name)

    def _find_model(self, name: str) -> str:
        served = [model for model in self._call("GET", "/v1/models").json()["data"] if not model.get("parent")]
        for model in served:
            if Path(name).name in (Path(model["id"]).name, Path(model.get("root") or "").name):
                return model["id"]
        raise UserError(f"The server at {self._url} holds {', '.join(model['id'] for model in served)}, not {name}.")

    def load_adapter(self, folder: Path) -> None:
        """The server reads `folder` from its own file system."""
        name = f"ttrl-{secrets.token_hex(8)}"  # under an old name, the prefix cache would serve stale results
        self._call("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        self._unload_adapter()
        self._adapter = name

    def _unload_adapter(self) -> None:
        if self._adapter:
            with contextlib.suppress(httpx.HTTPError):  # a server that has gone holds no adapter
                self._client.post("/v1/unload_lora_adapter", json={"lora_name": self._adapter}, timeout=30)

    def close(self) -> None:
        self._unload_adapter()
        self._client.close()

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        responses = self._in_flight(lambda request: self._complete(self._body(request)), requests)
        return [self._replies(request, response)[0] for request, response in zip(requests, responses, strict=True)]

    def rank(self, rankings: Sequence[Ranking]) -> list[list[float]]:
        """A request for each fork of the replies, which asks only for the next token and so hits the prefix cache."""
        asked: dict[tuple[int, TokenIds], dict[int, None]] = defaultdict(dict)
        for number, ranking in enumerate(rankings):
            for reply in ranking.replies:
                for at, token in enumerate(reply):
                    asked[number, reply[:at]][token] = None
        jobs = [
            (number, stem, list(tokens)[start : start + _MOST_TOKEN_IDS])
            for (number, stem), tokens in asked.items()
            for start in range(0, len(tokens), _MOST_TOKEN_IDS)
            if self._can_be_sent(rankings[number].chat, stem)
        ]
        values: dict[tuple[int, TokenIds], float] = {}
        # The prompts go first, with their pictures. The server then knows those, and has their keys.
        for wave in ([job for job in jobs if not job[1]], [job for job in jobs if job[1]]):
            for found in self._in_flight(partial(self._next_tokens, rankings), wave):
                values |= found
        try:
            return [
                [sum(values[number, reply[: at + 1]] for at in range(len(reply))) for reply in ranking.replies]
                for number, ranking in enumerate(rankings)
            ]
        except KeyError:
            raise UserError("The server cannot be sent these names token by token. Use --ask letters.") from None

    def _can_be_sent(self, chat: Chat, stem: TokenIds) -> bool:
        """A prompt goes as text, which cannot end inside a character."""
        return not stem or self.prompter.continuation(chat, self._text_of(stem).removeprefix(" ")) == stem

    def _text_of(self, stem: TokenIds) -> str:
        return self.prompter.tokenizer.decode(stem, clean_up_tokenization_spaces=False)

    def _next_tokens(
        self, rankings: Sequence[Ranking], job: tuple[int, TokenIds, list[int]]
    ) -> dict[tuple[int, TokenIds], float]:
        (number, stem, tokens), ranking = job, rankings[job[0]]
        chat = replace(ranking.chat, prefill=(ranking.chat.prefill + self._text_of(stem)).lstrip(" "))
        request, more = Request(ranking.question_id, chat, 1, path=ranking.path), _asking_for(tokens)
        if stem and not self._can_be_sent(ranking.chat, stem[:-1]):  # this costs a whole prefill
            more["prompt_logprobs"] = 0
        response = stem and chat.images and self._without_pictures(self._body(request, uploads=False) | more)
        response = response or self._complete(self._body(request) | more)
        self._check_prompt(ranking.question_id, ranking.chat, response.get("prompt_token_ids"), stem)
        following = _logprobs_of(tokens, response["choices"][0]["logprobs"]["content"][0])
        found = {(number, (*stem, token)): value for token, value in zip(tokens, following, strict=True)}
        for length, entry in zip(
            range(len(stem), 0, -1), reversed(response.get("prompt_logprobs") or []), strict=False
        ):
            found[number, stem[:length]] = entry[str(stem[length - 1])]["logprob"]
        return found

    def _without_pictures(self, body: dict[str, Any]) -> dict[str, Any] | None:
        """None if the server has let go of them."""
        with contextlib.suppress(httpx.TransportError):
            if (response := self._client.post(_COMPLETIONS, json=body)).is_success:
                return response.json()
        return None

    def _in_flight(self, work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
        threads = ThreadPoolExecutor(IN_FLIGHT)
        try:
            return list(threads.map(work, jobs))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        return self._replies(request, self._complete(self._body(request) | {"use_beam_search": True, "n": width}))

    def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        return self._call("POST", _COMPLETIONS, body).json()

    def _body(self, request: Request, uploads: bool = True) -> dict[str, Any]:
        if request.path != STANDARD:
            raise UserError("vLLM cannot reuse layers. Use --engine transformers.")
        chat, prompter = request.chat, self.prompter
        messages = prompter.messages(chat)
        if chat.images:
            parts = [
                {"type": "image_url", "uuid": f"{image.digest}-{prompter.max_pixels}"}
                | {"image_url": {"url": self._data_url(image)} if uploads else None}
                for image in chat.images
            ]
            messages[bool(chat.system)]["content"][: len(parts)] = parts
        continues = bool(chat.prefill) and survives_template(prompter, chat)
        if continues:
            messages.append(prompter.message("assistant", prompter.prefill(chat)))
        body = {
            "model": self._adapter or self._base,
            "messages": messages,
            "continue_final_message": continues,
            "add_generation_prompt": not continues,
            "chat_template_kwargs": {"enable_thinking": prompter.thinking},
            "max_completion_tokens": request.max_new_tokens,
            "seed": request.seed,
            # Every sampling setting is stated, in case the server takes its defaults from the checkpoint.
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "top_k": request.sampling.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logit_bias": dict.fromkeys(map(str, prompter.placeholder_ids), -100),
            "logprobs": True,
            "return_token_ids": True,
        }
        if chat.prefill and not continues:  # the template would trim it or take it apart, so send the prompt as text
            body |= {"chat_template": "{{ ttrl_prompt }}", "chat_template_kwargs": {"ttrl_prompt": prompter.text(chat)}}
        if request.stop:
            body |= {"stop": [request.stop], "min_tokens": min(2, request.max_new_tokens)}
        return body

    @cachedmethod(lambda self: self._images, key=lambda _, picture: picture.digest, condition=lambda self: self._lock)
    def _data_url(self, picture: Picture) -> str:
        buffer = io.BytesIO()
        picture.load(self.prompter.max_pixels).save(buffer, "PNG", compress_level=1)
        return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    def _replies(self, request: Request, response: dict[str, Any]) -> list[Reply]:
        self._check_prompt(request.question_id, request.chat, response.get("prompt_token_ids"))
        replies = []
        for choice in response["choices"]:
            ids, tokens = tuple(choice["token_ids"]), (choice.get("logprobs") or {}).get("content") or []
            logprob = fmean([token["logprob"] for token in tokens] or [0.0])
            # From the ids, as the other engine does: the server may move thinking into a field of its own.
            text = self.prompter.tokenizer.decode(ids, skip_special_tokens=True)
            stopped = bool(request.stop) and choice.get("stop_reason") == request.stop
            text = text.lstrip().partition(request.stop)[0] if stopped else text
            replies.append(Reply(text, ids, logprob, choice["finish_reason"] == "length", stopped))
        return replies

    def _check_prompt(self, name: str, chat: Chat, served: list[int] | None, more: tuple[int, ...] = ()) -> None:
        with self._lock:  # the prompter's caches are not made for threads
            expected = served and self.prompter.prompt(chat, name).ids + more
        if served and expected and tuple(served) != expected:
            raise UserError(
                f"The server's prompt for question {name} differs from ours ({len(served)} tokens "
                f"against {len(expected)}). Start it with: {shlex.join(server_flags(self.prompter, 0))}"
            )

    def _call(self, method: str, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        for delay in (*RETRY_DELAYS, None):
            try:
                response = self._client.request(method, route, json=body)
            except httpx.TransportError as error:
                problem = repr(error)
            else:
                if response.is_success:
                    return response
                problem = f"{response.status_code} {response.text[:500]}"
                if response.status_code == 404 and "lora" in route:
                    problem += " It needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and access to that folder."
                if body and "chat_template" in body and response.is_client_error:
                    problem += " For this model it needs --trust-request-chat-template."
                if response.is_client_error and response.status_code != 429:
                    break
            if delay:
                time.sleep(delay)
        raise UserError(f"The vLLM server at {self._url} failed on {route}: {problem}")


def _asking_for(tokens: list[int]) -> dict[str, Any]:
    """One token out of these, with the log-probability of each."""
    body = {"allowed_token_ids": tokens, "logprob_token_ids": tokens, "return_tokens_as_token_ids": True}
    return body | {"max_completion_tokens": 1, "temperature": 0.0, "top_logprobs": len(tokens), "logit_bias": None}


def _logprobs_of(tokens: Sequence[int], entry: dict[str, Any]) -> list[float]:
    known = {item["token"]: item["logprob"] for item in [entry, *entry["top_logprobs"]]}
    if missing := [token for token in tokens if f"token_id:{token}" not in known]:
        raise UserError(f"The server gave no log-probability for tokens {missing}. It needs vLLM 0.32 or newer.")
    return [known[f"token_id:{token}"] for token in tokens]
