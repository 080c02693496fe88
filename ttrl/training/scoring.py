"""Log-probabilities of completions on the standard path, with each shared token computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import Decoder, Frame
from ttrl.models.likelihood import branches, reply_logprobs
from ttrl.models.prompts import Prompt
from ttrl.models.tails import tail_states
from ttrl.training.token_scores import token_scores

Completion = tuple[Prompt, tuple[int, ...]]

_PACK_TOKENS = 4096  # a pack's mask grows with the square of its length
_LONG_TOKENS = 384  # of a pack's replies. From here on, they are better read apart from its tree
_ACTIVATION_BYTES_PER_UNIT = 200  # for one hidden unit of one token in one layer, with LoRA and its dropout
_MOST_CPU_ACTIVATIONS = 6 << 30  # a container may have far less memory than its host shows


def score(
    decoder: Decoder, completions: Sequence[Completion], temperature: float, checkpointing: bool | None = False
) -> list[Tensor]:
    """For each completion, [tokens, 2]: log-probability and entropy at `temperature`.

    With `checkpointing` None, activations are recomputed only if keeping them would take much memory.
    """
    distinct = sorted({item for item in completions if item[1]}, key=lambda item: (item[0].group, item[0].key, item[1]))
    batches = [(batch, [(prompt, ids[:-1]) for prompt, ids in batch]) for batch in _batches(distinct)]
    apart = [0 if (count := sum(len(ids) for _, ids in tails)) < _LONG_TOKENS else count for _, tails in batches]
    frames = [
        decoder.frame(prompt if is_long else prompt.extended(ids) for prompt, ids in tails)
        for (_, tails), is_long in zip(batches, apart, strict=True)
    ]
    if checkpointing is None:
        checkpointing = _would_take_much_memory(decoder, sum(apart) + sum(f.pack.ids.numel() for f in frames))
    scores: dict[Completion, Tensor] = {}
    for (batch, tails), frame, is_long in zip(batches, frames, apart, strict=True):
        if is_long:
            states = torch.cat(tail_states(decoder, frame, tails, checkpointing and torch.is_grad_enabled()))
        else:
            hidden = _hidden_states(decoder, frame, checkpointing and torch.is_grad_enabled()).flatten(0, 1)
            slots = [frame.pack.slots(prompt.extended(ids))[-len(ids) - 1 :] for prompt, ids in tails]
            states = hidden[torch.cat(slots).to(decoder.device)]
        targets = torch.tensor([token for _, ids in batch for token in ids], device=decoder.device)
        values = token_scores(decoder, states, targets, temperature)
        scores.update(zip(batch, values.split([len(ids) for _, ids in batch]), strict=True))
    return [scores[item] if item[1] else torch.zeros(0, 2, device=decoder.device) for item in completions]


@dataclass(frozen=True)
class Options:
    """A prompt, and `ways` replies for each of its options."""

    prompt: Prompt
    replies: tuple[tuple[int, ...], ...]
    ways: int

    @property
    def key(self) -> tuple[str, int]:
        return self.prompt.key, hash(self.replies)  # of integers alone, so it is the same in every process


def option_logprobs(decoder: Decoder, asked: Sequence[Options], checkpointing: bool | None = False) -> list[Tensor]:
    """For each of `asked`, the log-likelihood of every option."""
    inputs = [branch for options in asked for branch in branches(options.prompt, options.replies)]
    frame = decoder.frame(inputs)
    checkpointing = _would_take_much_memory(decoder, frame.pack.ids.numel()) if checkpointing is None else checkpointing
    hidden = _hidden_states(decoder, frame, checkpointing and torch.is_grad_enabled())
    replies = [reply for options in asked for reply in options.replies]
    values = reply_logprobs(decoder, hidden, frame.pack, inputs, replies).split([len(o.replies) for o in asked])
    return [part.view(-1, options.ways).logsumexp(1) for part, options in zip(values, asked, strict=True)]


def _would_take_much_memory(decoder: Decoder, tokens: int) -> bool:
    if decoder.device.type == "cuda":
        budget = torch.cuda.get_device_properties(decoder.device).total_memory // 6
    else:
        budget = min(psutil.virtual_memory().available // 3, _MOST_CPU_ACTIVATIONS)
    return tokens * len(decoder.layers) * decoder.config.hidden_size * _ACTIVATION_BYTES_PER_UNIT > budget


def _batches(completions: Sequence[Completion]) -> Iterator[list[Completion]]:
    batch: list[Completion] = []
    tokens = 0
    for prompt, ids in completions:
        if batch and tokens + len(ids) > max(_PACK_TOKENS, 2 * len(prompt.ids)):
            yield batch
            batch, tokens = [], 0
        shares_a_lane = batch and batch[-1][0].group == prompt.group
        tokens += len(ids) + (0 if shares_a_lane else len(prompt.ids))
        batch.append((prompt, ids))
    if batch:
        yield batch


def _hidden_states(decoder: Decoder, frame: Frame, checkpointing: bool) -> Tensor:
    # Checkpointed here, around a pure function. The layers' own checkpointing would drop a recurrent state.
    def layer(index: int, hidden: Tensor) -> Tensor:
        return decoder.run_layer(index, hidden, frame)[0]

    hidden = decoder.embed(frame)
    for index in range(len(decoder.layers)):
        hidden = checkpoint(layer, index, hidden, use_reentrant=False) if checkpointing else layer(index, hidden)
    return hidden
