"""The log-likelihood of given replies, read off a prefix tree that holds them all."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import Decoder
from ttrl.models.pack import Pack
from ttrl.models.prompts import Prompt

Replies = Sequence[tuple[int, ...]]

_LOGIT_ROWS = 256


def branches(prompt: Prompt, replies: Replies) -> list[Prompt]:
    """For each reply, what the decoder must read in order to score it."""
    stems = {stem: prompt.extended(stem) for stem in dict.fromkeys(reply[:-1] for reply in replies)}
    return [stems[reply[:-1]] for reply in replies]


def reply_logprobs(decoder: Decoder, hidden: Tensor, pack: Pack, inputs: Sequence[Prompt], replies: Replies) -> Tensor:
    """One number for each reply. `inputs` are their branches, and `hidden` is the last layer's output for `pack`."""
    ends = {branch: pack.slots(branch)[-branch.replied - 1 :] for branch in dict.fromkeys(inputs)}
    slots, rows = torch.cat([ends[branch] for branch in inputs]).unique(return_inverse=True)
    targets = torch.tensor([token for reply in replies for token in reply])
    states = hidden.flatten(0, 1)[slots.to(decoder.device)]

    def chunk(states: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        return decoder.logits(states).log_softmax(-1)[rows, targets]

    values = torch.zeros(len(targets), device=decoder.device)
    for start in range(0, len(slots), _LOGIT_ROWS):
        inside = ((rows >= start) & (rows < start + _LOGIT_ROWS)).nonzero()[:, 0]
        part = states[start : start + _LOGIT_ROWS], rows[inside] - start, targets[inside]
        # A thousand names would otherwise keep thousands of rows of logits until the backward pass.
        recompute = len(slots) > _LOGIT_ROWS and torch.is_grad_enabled()
        values[inside] = checkpoint(chunk, *part, use_reentrant=False) if recompute else chunk(*part)
    tokens = values.split([len(reply) for reply in replies])
    return torch.nn.utils.rnn.pad_sequence(list(tokens), batch_first=True).sum(1)
