"""Chooses the next token. The checkpoint's own generation settings play no part."""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from ttrl.rollouts.types import Request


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
