"""Each token's log-probability and entropy, without a tensor of logits for every step of the arithmetic."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import Decoder

_LOGIT_ROWS = 256
_CPU_LOGITS = 1 << 18  # at a time, so that they stay in the CPU's cache


def token_scores(decoder: Decoder, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[tokens, 2]"""

    def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return _Scores.apply(decoder.narrow_logits(hidden), targets[:, None], temperature)

    if len(targets) <= _LOGIT_ROWS:
        return chunk(hidden, targets)
    # Long completions would otherwise keep a row of logits for every token until the backward pass.
    parts = zip(hidden.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
    return torch.cat([checkpoint(chunk, *part, use_reentrant=False) for part in parts])


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        scores = logits.new_empty(len(logits), 2, dtype=torch.float32)
        for rows, logprobs in _logprobs(logits, temperature):
            scores[rows, :1] = logprobs.gather(1, targets[rows])
            scores[rows, 1] = -logprobs.exp().mul_(logprobs).sum(1)
        context.save_for_backward(logits, targets, scores)
        context.temperature = temperature
        return scores

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        (logits, targets, scores), outer = context.saved_tensors, outer / context.temperature
        gradient = torch.empty_like(logits)
        for rows, logprobs in _logprobs(logits, context.temperature):
            # A log-probability moves by one-hot - p, and the entropy H by -p (log p + H).
            (of_logprob, of_entropy), chances = outer[rows].split(1, 1), logprobs.exp()
            slopes = logprobs.add_(scores[rows, 1:]).mul_(-of_entropy).sub_(of_logprob).mul_(chances)
            gradient[rows] = slopes.scatter_add_(1, targets[rows], of_logprob)
        return gradient, None, None


def _logprobs(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    count = max(2, _CPU_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    for start in range(0, len(logits), count):
        rows = slice(start, start + count)
        yield rows, (logits[rows].float() / temperature).log_softmax(1)
