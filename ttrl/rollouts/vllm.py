"""The vLLM engine: a client of its server API, so the server may live in another environment or on other machines."""

import base64
import contextlib
import io
import os
import secrets
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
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

IN_FLIGHT = 128
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_SECONDS_FOR_A_REPLY = 1800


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
        responses = self._complete_all([self._body(request) for request in requests])
        return [self._replies(request, response)[0] for request, response in zip(requests, responses, strict=True)]

    def rank(self, rankings: Sequence[Ranking]) -> list[list[float]]:
        """A request for each name: it is scored as the end of the prompt, and its endings as the next token."""
        jobs: list[tuple[int, tuple[int, ...], list[int]]] = []
        for number, ranking in enumerate(rankings):
            endings: dict[tuple[int, ...], list[int]] = {}
            for reply in dict.fromkeys(ranking.replies):
                endings.setdefault(reply[:-1], []).append(reply[-1])
            jobs += [(number, stem, tokens) for stem, tokens in endings.items()]
        values: dict[tuple[int, tuple[int, ...]], float] = {}
        for start in range(0, len(jobs), IN_FLIGHT):
            some = jobs[start : start + IN_FLIGHT]
            bodies = [self._ranking_body(rankings[number], stem, tokens) for number, stem, tokens in some]
            for (number, stem, tokens), response in zip(some, self._complete_all(bodies), strict=True):
                ranking = rankings[number]
                self._check_prompt(ranking.question_id, ranking.chat, response.get("prompt_token_ids"), stem)
                scored = zip(stem[::-1], reversed(response.get("prompt_logprobs") or []), strict=False)
                known = [entry[str(token)]["logprob"] for token, entry in scored]
                if len(known) < len(stem):
                    raise UserError("The server gave no prompt_logprobs, so it cannot rank names. Use --ask letters.")
                following = _logprobs_of(tokens, response["choices"][0]["logprobs"]["content"][0])
                values |= {(number, (*stem, t)): sum(known) + value for t, value in zip(tokens, following, strict=True)}
        return [[values[number, reply] for reply in ranking.replies] for number, ranking in enumerate(rankings)]

    def _ranking_body(self, ranking: Ranking, stem: tuple[int, ...], tokens: list[int]) -> dict[str, Any]:
        name = self.prompter.tokenizer.decode(stem, clean_up_tokenization_spaces=False)
        chat = replace(ranking.chat, prefill=ranking.chat.prefill + name)
        body = self._body(Request(ranking.question_id, chat, 1, path=ranking.path)) | _asking_for(tokens)
        return body | ({"prompt_logprobs": 0} if stem else {})

    def _complete_all(self, bodies: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        threads = ThreadPoolExecutor(IN_FLIGHT)
        try:
            return list(threads.map(self._complete, bodies))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        return self._replies(request, self._complete(self._body(request) | {"use_beam_search": True, "n": width}))

    def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        return self._call("POST", "/v1/chat/completions", body).json()

    def _body(self, request: Request) -> dict[str, Any]:
        if request.path != STANDARD:
            raise UserError("vLLM cannot reuse layers. Use --engine transformers.")
        chat, prompter = request.chat, self.prompter
        messages = prompter.messages(chat)
        if chat.images:
            parts = [{"type": "image_url", "image_url": {"url": self._data_url(image)}} for image in chat.images]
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

    @cachedmethod(lambda self: self._images, key=lambda _, picture: picture.digest)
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
        if served is not None and tuple(served) != (expected := self.prompter.prompt(chat, name).ids + more):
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
