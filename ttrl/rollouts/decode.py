"""Continues prefilled prompts, a token at a time, as one batch that finished rows leave."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ttrl.models.decoder import Decoder
from ttrl.models.load import LoadedModel
from ttrl.models.memory import Memory, join, keep_rows
from ttrl.models.prompts import Prompt
from ttrl.rollouts.paths import LayerPath
from ttrl.rollouts.prefill import Stream, blend, unpack
from ttrl.rollouts.tokens import TokenPicker, measure
from ttrl.rollouts.types import Reply, Request

Branch = tuple[Stream, Sequence[Prompt]]

_STEPS_BEFORE_PACKING = 8  # a run of short answers never pays for it
GPU_STEPS_BETWEEN_CHECKS = 8  # asking which rows have ended makes the host wait for the device


class Batch:
    """The rows still being decoded. They all make the same layer calls, those of `path`."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch], path: LayerPath) -> None:
        self._decoder, self._branches, self._path = decoder, branches, path
        hidden, positions = zip(*(stream.last_tokens(prompts) for stream, prompts in branches), strict=True)
        self.logits = decoder.logits(torch.cat(hidden))
        self._positions = torch.cat(positions).to(decoder.device)
        lengths = [len(prompt.ids) for _, prompts in branches for prompt in prompts]
        self._length = max(lengths)
        padding = torch.tensor([self._length - length for length in lengths], device=decoder.device)
        self._padding = padding if min(lengths) < self._length else None
        self.rows = torch.arange(len(lengths), device=decoder.device)
        self._memories: list[Memory] = []

    def keep(self, kept: Tensor) -> None:
        self.rows, self._positions = self.rows[kept], self._positions[kept]
        self._padding = None if self._padding is None else self._padding[kept]
        for memory in self._memories:
            keep_rows(memory, kept)

    def feed(self, tokens: Tensor) -> None:
        decoder, path = self._decoder, self._path
        if not self._memories:  # built late: a one-token reply never needs them
            self._unpack()
        self._length += 1
        attention = decoder.step_attention(self._positions, self._padding, self._length)
        memories = iter(self._memories)
        hidden = decoder.embed_tokens(tokens[:, None])
        for index in range(len(decoder.layers)):
            hidden = decoder.call_layer(index, hidden, attention, next(memories))
            if path.repeats_while_decoding and index + 1 == path.last:
                for _ in range(path.repeats - 1):
                    output = hidden
                    for again in path.window:
                        output = decoder.call_layer(again, output, attention, next(memories))
                    hidden = blend(hidden, output, path.strength)
        self._positions = self._positions + 1
        self.logits = decoder.logits(hidden[:, 0])

    def _unpack(self) -> None:
        parts = [unpack(self._decoder, stream, prompts, self._length) for stream, prompts in self._branches]
        self._memories = [join(layer) for layer in zip(*parts, strict=True)]
        if len(self.rows) < len(self._memories[0].tensors[0]):
            for memory in self._memories:
                keep_rows(memory, self.rows)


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

    with contextlib.ExitStack() as for_long_replies:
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
            if step == _STEPS_BEFORE_PACKING:
                for_long_replies.enter_context(model.decoder.packed.in_use())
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
