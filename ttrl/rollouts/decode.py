"""Continues prefilled prompts, a token at a time, as one batch that finished rows leave."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ttrl.models.decoder import Decoder
from ttrl.models.load import LoadedModel
from ttrl.rollouts.paths import LayerPath
from ttrl.rollouts.prefill import blend
from ttrl.rollouts.steps import Branch, LeanSteps, StockSteps, steps_for
from ttrl.rollouts.tokens import TokenPicker, measure
from ttrl.rollouts.types import Reply, Request

GPU_STEPS_BETWEEN_CHECKS = 8  # asking which rows have ended makes the host wait for the device


class Batch:
    """The rows still being decoded. They all make the same layer calls, those of `path`."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch], path: LayerPath, most_tokens: int) -> None:
        self._decoder, self._branches, self._path, self._most_tokens = decoder, branches, path, most_tokens
        hidden, positions = zip(*(stream.last_tokens(prompts) for stream, prompts in branches), strict=True)
        self.logits = decoder.logits(torch.cat(hidden))
        self._positions = torch.cat(positions).to(decoder.device)
        self.rows = torch.arange(len(self._positions), device=decoder.device)
        self._steps: LeanSteps | StockSteps | None = None

    def keep(self, kept: Tensor) -> None:
        self.rows, self._positions = self.rows[kept], self._positions[kept]
        if self._steps:
            self._steps.keep(kept)

    def feed(self, tokens: Tensor) -> None:
        decoder, path = self._decoder, self._path
        if not self._steps:  # built late: a one-token reply never needs them
            self._steps = steps_for(decoder, self._branches, self._most_tokens)
            if len(self.rows) < sum(len(prompts) for _, prompts in self._branches):
                self._steps.keep(self.rows)
        call, hidden = self._steps.begin(self._positions), decoder.embed_tokens(tokens)
        for index in range(len(decoder.layers)):
            hidden = call(index, hidden)
            if path.repeats_while_decoding and index + 1 == path.last:
                for _ in range(path.repeats - 1):
                    output = hidden
                    for again in path.window:
                        output = call(again, output)
                    hidden = blend(hidden, output, path.strength)
        self._positions = self._positions + 1
        self.logits = decoder.logits(hidden, self._steps.head)


def choose(model: LoadedModel, batch: Batch, requests: Sequence[Request]) -> list[Reply]:
    """The likeliest of each request's allowed words."""
    replies = []
    for request, logprobs in zip(requests, batch.logits.log_softmax(-1).cpu(), strict=True):
        ids = [model.prompter.first_token(request.chat, word) for word in request.allowed]
        odds = logprobs[ids].softmax(-1)
        best = int(odds.argmax())
        replies.append(
            Reply(request.allowed[best], (ids[best],), float(logprobs[ids[best]]), odds=tuple(odds.tolist()))
        )
    return replies


def decode(model: LoadedModel, batch: Batch, requests: Sequence[Request], check_every: int) -> list[Reply]:
    device, vocabulary = model.decoder.device, batch.logits.shape[-1]
    picker = TokenPicker(requests, [token for token in model.prompter.placeholder_ids if token < vocabulary], device)
    limits = torch.tensor([request.max_new_tokens for request in requests], device=device)
    steps = max(request.max_new_tokens for request in requests)
    tokens = torch.zeros(len(requests), steps, dtype=torch.long, device=device)
    measures = torch.zeros(len(requests), steps, 2, device=device)
    ended = torch.zeros(len(requests), dtype=torch.bool, device=device)
    end_ids = torch.tensor(model.end_ids, device=device)
    any_stop = any(request.stop for request in requests)

    for step in range(steps):
        picked = picker.pick(batch.logits, batch.rows, step)
        tokens[batch.rows, step] = picked
        measures[batch.rows, step] = measure(batch.logits, picked)
        ended[batch.rows] |= (picked[:, None] == end_ids).any(-1) | (limits[batch.rows] <= step + 1)
        # Short answers end within a few tokens, so look early as well as regularly.
        if step < 3 or (step + 1) % check_every == 0 or step + 1 == steps:
            for row in batch.rows.tolist() if any_stop else ():
                ended[row] |= _has_stopped(model, requests[row], tokens[row, : step + 1].tolist())
            kept = (~ended[batch.rows]).nonzero()[:, 0]
            if not len(kept):
                break
            if len(kept) < len(picked):
                batch.keep(kept)
                picked = picked[kept]
        batch.feed(picked)
    return [_reply(model, *row) for row in zip(requests, tokens.tolist(), measures.cpu(), strict=True)]


def _has_stopped(model: LoadedModel, request: Request, ids: Sequence[int]) -> bool:
    return bool(request.stop) and request.stop in model.prompter.tokenizer.decode(ids).lstrip()


def _reply(model: LoadedModel, request: Request, ids: list[int], measures: Tensor) -> Reply:
    length, stopped = request.max_new_tokens, False
    for count, token in enumerate(ids[:length], start=1):
        stopped = _has_stopped(model, request, ids[:count] if request.stop else ())
        if stopped or token in model.end_ids:
            length = count
            break
    ended = ids[length - 1] in model.end_ids
    text = model.prompter.tokenizer.decode(ids[: length - ended], skip_special_tokens=True)
    if stopped:
        text = text.lstrip().partition(request.stop)[0]
    logprob, certainty = measures[:length].mean(0).tolist()
    return Reply(text, tuple(ids[:length]), logprob, not (ended or stopped), stopped, certainty)
