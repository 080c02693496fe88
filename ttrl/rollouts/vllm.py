"""The vLLM engine: a client of its server API, so the server may live in another environment or on other machines."""

import base64
import contextlib
import io
import math
import os
import secrets
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from ttrl.data.images import Picture
from ttrl.errors import UserError
from ttrl.lru import Lru
from ttrl.models.prompts import Prompter
from ttrl.rollouts.paths import STANDARD
from ttrl.rollouts.types import Reply, Request
from ttrl.rollouts.vllm_server import server_flags

IN_FLIGHT = 128
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_SECONDS_FOR_A_REPLY = 1800


class VllmEngine:
    def __init__(self, url: str, model_name: str, prompter: Prompter) -> None:
        self.prompter = prompter
        key = os.environ.get("VLLM_API_KEY")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._client = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_SECONDS_FOR_A_REPLY, connect=10),
            limits=httpx.Limits(max_connections=IN_FLIGHT),
            trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for this machine
        )
        self._images: Lru[str] = Lru(256 << 20, len)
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
        bodies = [self._body(request) for request in requests]
        threads = ThreadPoolExecutor(IN_FLIGHT)
        try:
            responses = list(threads.map(self._complete, bodies))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [self._replies(request, response)[0] for request, response in zip(requests, responses, strict=True)]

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
        if chat.prefill:
            messages.append(prompter.message("assistant", prompter.prefill(chat)))
        body = {
            "model": self._adapter or self._base,
            "messages": messages,
            "continue_final_message": bool(chat.prefill),
            "add_generation_prompt": not chat.prefill,
            "chat_template_kwargs": {"enable_thinking": prompter.thinking},
            "max_completion_tokens": request.max_new_tokens,
            # No seed: a CPU server dies when a seeded request's prompt is split across two of its batches.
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
        if request.stop:
            body |= {"stop": [request.stop], "min_tokens": min(2, request.max_new_tokens)}
        if request.allowed:
            ids = [prompter.first_token(chat, word) for word in request.allowed]
            body |= {"allowed_token_ids": ids, "logprob_token_ids": ids, "return_tokens_as_token_ids": True}
            body |= {"max_completion_tokens": 1, "temperature": 0.0, "top_logprobs": len(ids), "logit_bias": None}
        return body

    def _data_url(self, picture: Picture) -> str:
        def encode() -> str:
            buffer = io.BytesIO()
            picture.load(self.prompter.max_pixels).save(buffer, "PNG", compress_level=1)
            return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"

        return self._images.get(picture.digest, encode)

    def _replies(self, request: Request, response: dict[str, Any]) -> list[Reply]:
        self._check_prompt(request, response.get("prompt_token_ids"))
        replies = []
        for choice in response["choices"]:
            ids, tokens = tuple(choice["token_ids"]), (choice.get("logprobs") or {}).get("content") or []
            logprob = fmean([token["logprob"] for token in tokens] or [0.0])
            if request.allowed:
                replies.append(self._chosen(request, ids[0], tokens[0]))
                continue
            # From the ids, as the other engine does: the server may move thinking into a field of its own.
            text = self.prompter.tokenizer.decode(ids, skip_special_tokens=True)
            stopped = bool(request.stop) and choice.get("stop_reason") == request.stop
            text = text.lstrip().partition(request.stop)[0] if stopped else text
            replies.append(Reply(text, ids, logprob, choice["finish_reason"] == "length", stopped))
        return replies

    def _chosen(self, request: Request, token: int, entry: dict[str, Any]) -> Reply:
        ids = [self.prompter.first_token(request.chat, word) for word in request.allowed]
        known = {item["token"]: item["logprob"] for item in [entry, *entry["top_logprobs"]]}
        if missing := [token for token in ids if f"token_id:{token}" not in known]:
            raise UserError(f"The server gave no log-probability for tokens {missing}. It needs vLLM 0.32 or newer.")
        weights = [math.exp(known[f"token_id:{token}"] - entry["logprob"]) for token in ids]
        odds = tuple(weight / sum(weights) for weight in weights)
        return Reply(request.allowed[ids.index(token)], (token,), entry["logprob"], odds=odds)

    def _check_prompt(self, request: Request, served: list[int] | None) -> None:
        # A template may trim the end of a continued reply, so only prompts that it cannot trim are compared.
        if served is None or request.chat.prefill != request.chat.prefill.rstrip() or "\n" in request.chat.prefill:
            return
        expected = self.prompter.prompt(request.chat, request.question_id).ids
        if tuple(served) != expected:
            raise UserError(
                f"The server's prompt for question {request.question_id} differs from ours ({len(served)} tokens "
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
                if response.is_client_error and response.status_code != 429:
                    break
            if delay:
                time.sleep(delay)
        raise UserError(f"The vLLM server at {self._url} failed on {route}: {problem}")
