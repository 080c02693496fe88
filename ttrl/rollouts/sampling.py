"""Samples replies a token at a time. The checkpoint's own generation settings play no part."""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from ttrl.models.decode import DecodeBatch
from ttrl.models.load import LoadedModel
from ttrl.models.own_forward import OwnBatch
from ttrl.rollouts.types import Reply, Request


class TokenPicker:
    """Samples by inverting the CDF at numbers drawn from each request's seed, so batching cannot change a reply.

    All the requests have the same top-k and top-p.
    """

    def __init__(self, requests: Sequence[Request], banned: Sequence[int], device: torch.device) -> None:
        steps = max(request.max_new_tokens for request in requests)
        draws = numpy.stack([numpy.random.default_rng(request.seed).random(steps, "float32") for request in requests])
        self._draws = torch.from_numpy(draws).to(device)
        self._temperatures = torch.tensor([[request.sampling.temperature] for request in requests], device=device)
        self._banned = torch.tensor(banned, dtype=torch.long, device=device)
        self._all_greedy = not any(request.sampling.temperature for request in requests)
        self._top_k, self._top_p = requests[0].sampling.top_k, requests[0].sampling.top_p

    def pick(self, logits: Tensor, rows: Tensor, step: int) -> Tensor:
        logits = logits.index_fill(1, self._banned, -math.inf)
        best = logits.argmax(-1)
        if self._all_greedy:
            return best
        temperatures = self._temperatures[rows]
        cumulative = self._filter(logits / temperatures.clamp(min=1e-6)).softmax(-1).cumsum(-1)
        # With the draw in (0, 1], the first index that reaches it always has some probability of its own.
        targets = (1 - self._draws[rows, step, None]) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, targets)[:, 0].clamp(max=logits.shape[-1] - 1)
        # A parallel cumulative sum need not be flat across zeros, so rule a banned token out once more.
        return torch.where(
            (temperatures[:, 0] > 0) & logits.gather(1, sampled[:, None])[:, 0].isfinite(), sampled, best
        )

    def _filter(self, logits: Tensor) -> Tensor:
        if 0 < self._top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self._top_k).values[:, -1:], -math.inf)
        if self._top_p < 1:
            probabilities, order = logits.softmax(-1).sort(descending=True)
            beyond = probabilities.cumsum(-1) - probabilities >= self._top_p
            logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        return logits


def measure(logits: Tensor, tokens: Tensor) -> Tensor:
    """[rows, 2]: each token's log-probability, and the KL from the uniform distribution to the model's."""
    logprobs = logits.log_softmax(-1)
    certainty = -logprobs.mean(-1) - math.log(logits.shape[-1])
    return torch.stack([logprobs.gather(1, tokens[:, None])[:, 0], certainty], dim=1)


def decode(
    model: LoadedModel, batch: DecodeBatch | OwnBatch, requests: Sequence[Request], check_every: int
) -> list[Reply]:
    picker = TokenPicker(requests, model.prompter.placeholder_ids, device := model.decoder.device)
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
