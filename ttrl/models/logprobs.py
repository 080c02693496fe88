"""The log-probabilities of given replies, with each shared token computed once. For ranking and training alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import Decoder, TreeInputs, run_layers
from ttrl.models.kv_cache import LeftPadded, TreeCache
from ttrl.models.own_forward import OwnForward
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prefill import Prefill
from ttrl.models.prompts import Prompt
from ttrl.models.reply_tree import Replies, reply_tree

Completion = tuple[Prompt, tuple[int, ...]]
Wanted = Mapping[LayerPath, Sequence[tuple[Prompt, Replies]]]
_LOGIT_ROWS = 256  # that are kept for a backward pass
_CPU_LOGITS = 1 << 18  # at a time, so that they stay in the CPU's cache
_TREE_TOKENS = 4096  # a tree's mask grows with the square of its length
_LONG_TOKENS = 384  # of a tree's replies. From here on, they are better read apart from it
_SHORTEST_IN_A_BATCH = 0.75  # of its longest. The rest is padding


def reply_logprobs(
    decoder: Decoder | OwnForward, wanted: Wanted, checkpointing: bool | None = False
) -> dict[LayerPath, Tensor]:
    """One number for each reply of each prompt."""
    sums = {}
    for path, (hidden, rows) in _predictors(decoder, wanted, decoder.room(checkpointing)).items():
        trees = [reply_tree(replies) for _, replies in wanted[path]]
        tokens = _read_off(decoder, hidden, rows, numpy.concatenate([tree.targets for tree in trees]))[:, 0]
        lengths = numpy.concatenate([tree.lengths for tree in trees])[:, None]
        steps = numpy.arange(1, lengths.max() + 1)
        places = torch.from_numpy((lengths.cumsum(0) - lengths + steps) * (steps <= lengths))  # 0 is the padding
        sums[path] = torch.nn.functional.pad(tokens, (1, 0))[places.to(decoder.device)].sum(1)
    return sums


def token_logprobs(
    decoder: Decoder | OwnForward,
    completions: Sequence[Completion],
    temperature: float,
    checkpointing: bool | None = False,
) -> list[Tensor]:
    """For each completion, [tokens, 2]: log-probability and entropy at `temperature`, on the standard path."""
    distinct = sorted({item for item in completions if item[1]}, key=lambda item: (item[0].group, item[0].key, item[1]))
    batches = list(_batches(distinct))
    room_for_a_token = decoder.room(checkpointing) / max(1, sum(tokens for _, tokens in batches))
    scores: dict[Completion, Tensor] = {}
    for batch, tokens in batches:
        if isinstance(decoder, Decoder) and sum(len(ids) - 1 for _, ids in batch) >= _LONG_TOKENS:
            hidden, rows = _beside_the_tree(decoder, batch, tokens * room_for_a_token)
        else:
            by_prompt = [(prompt, tuple(ids for _, ids in some)) for prompt, some in groupby(batch, itemgetter(0))]
            hidden, rows = _predictors(decoder, {STANDARD: by_prompt}, tokens * room_for_a_token)[STANDARD]
        targets = numpy.concatenate([ids for _, ids in batch])
        values = _read_off(decoder, hidden, rows, targets, temperature, with_entropy=True)
        scores.update(zip(batch, values.split([len(ids) for _, ids in batch]), strict=True))
    return [scores[item] if item[1] else torch.zeros(0, 2, device=decoder.device) for item in completions]


def _batches(completions: Sequence[Completion]) -> Iterator[tuple[list[Completion], int]]:
    batch: list[Completion] = []
    tokens = 0
    for prompt, ids in completions:
        if batch and tokens + len(ids) > max(_TREE_TOKENS, 2 * len(prompt.ids)):
            yield batch, tokens
            batch, tokens = [], 0
        shares_a_lane = batch and batch[-1][0].group == prompt.group
        tokens += len(ids) + (0 if shares_a_lane else len(prompt.ids))
        batch.append((prompt, ids))
    if batch:
        yield batch, tokens


def _predictors(decoder: Decoder | OwnForward, wanted: Wanted, room: float) -> dict[LayerPath, tuple[Tensor, Tensor]]:
    """By path: the last layer's outputs that predict a token, and which of them predicts each."""
    if isinstance(decoder, OwnForward):
        return {path: decoder.predictors(some, path, room) for path, some in wanted.items()}
    branches = {path: [replace(p, replies=reply_tree(replies)) for p, replies in some] for path, some in wanted.items()}
    found = {}
    for path, state in Prefill(decoder, room=room).run(branches).items():
        ends = [
            numpy.take(state.tree.slots(b)[len(b.ids) - 1 :], b.replies.predictors) for b in branches[path] if b.replies
        ]
        slots, rows = torch.from_numpy(numpy.concatenate(ends)).unique(return_inverse=True)
        found[path] = state.hidden.flatten(0, 1)[slots.to(decoder.device)], rows
    return found


def _beside_the_tree(decoder: Decoder, completions: Sequence[Completion], room: float) -> tuple[Tensor, Tensor]:
    """As `_predictors`, for long replies: in one tree, attention would cost the square of them all together."""
    inputs = decoder.tree_inputs(prompt for prompt, _ in completions)
    groups = list(_of_like_length(completions))
    batches = [_Replies(decoder, inputs, group) for group in groups]

    def layer(index: int, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
        hidden, cache = decoder.run_layer(index, states[0], inputs)
        return hidden, *(batch.layer(index, part, cache) for batch, part in zip(batches, states[1:], strict=True))

    embedded = decoder.embed(inputs), *(decoder.embed_tokens(batch.ids) for batch in batches)
    prompts, *replies = run_layers(layer, range(len(decoder.layers)), embedded, room)
    ends = prompts.flatten(0, 1)[inputs.tree.last_slots([prompt for prompt, _ in completions]).to(decoder.device)]
    rows = dict(zip(chain(*groups), chain(*replies), strict=True))
    parts = [(end[None], rows[item][: len(item[1]) - 1]) for end, item in zip(ends, completions, strict=True)]
    hidden = torch.cat(list(chain(*parts)))
    return hidden, torch.arange(len(hidden))


def _of_like_length(completions: Iterable[Completion]) -> Iterator[list[Completion]]:
    """The longest first."""
    left = sorted(completions, key=lambda item: -len(item[1]))
    while left:
        size = sum(len(ids) >= _SHORTEST_IN_A_BATCH * len(left[0][1]) for _, ids in left)
        yield left[:size]
        left = left[size:]


class _Replies:
    """A padded batch of replies, which attend to their prompts in a tree."""

    def __init__(self, decoder: Decoder, inputs: TreeInputs, completions: Sequence[Completion]) -> None:
        self._decoder, self._tree = decoder, inputs.tree
        prompts = [prompt for prompt, _ in completions]
        width = max(2, len(completions[0][1]) - 1)  # one token alone would take a kernel that has no backward
        self._prompts = LeftPadded(prompts, max(len(prompt.ids) for prompt in prompts), decoder.device)
        positions = inputs.positions[0].flatten()[inputs.tree.last_slots(prompts)].to(decoder.device) + 1
        self._attention = decoder.step_attention(positions, self._prompts.padding, self._prompts.width + width, width)
        self.ids = torch.tensor([(ids + (0,) * width)[:width] for _, ids in completions], device=decoder.device)

    def layer(self, index: int, hidden: Tensor, cache: TreeCache) -> Tensor:
        return self._decoder.call_layer(index, hidden, self._attention, self._prompts.cache(self._tree, cache))


def _read_off(
    decoder: Decoder | OwnForward,
    hidden: Tensor,
    rows: Tensor,
    targets: numpy.ndarray,
    temperature: float = 1.0,
    with_entropy: bool = False,
) -> Tensor:
    """[tokens, 2] for the `targets`, each predicted by its one of the `rows` of `hidden`."""
    pairs, places = (rows << 32 | torch.from_numpy(targets)).unique(return_inverse=True)
    sizes = torch.bincount((pairs >> 32) // _LOGIT_ROWS).tolist()

    def chunk(hidden: Tensor, pairs: Tensor) -> Tensor:
        rows, targets = (pairs >> 32) % _LOGIT_ROWS, pairs & 0xFFFFFFFF
        return _LogProbs.apply(decoder.narrow_logits(hidden), rows, targets, temperature, with_entropy)

    # Long replies, or a thousand names, would otherwise keep a row of logits for every token until the backward pass.
    call = partial(checkpoint, chunk, use_reentrant=False) if sizes[1:] and hidden.requires_grad else chunk
    parts = zip(hidden.split(_LOGIT_ROWS), pairs.to(decoder.device).split(sizes), strict=True)
    return torch.cat([call(*part) for part in parts])[places.to(decoder.device)]


class _LogProbs(torch.autograd.Function):
    """Makes one copy of the logits, where autograd would keep one for every step of the arithmetic."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        normalisers, entropies = logits.new_zeros(2, len(logits), 1, dtype=torch.float32)
        for some, scaled in _scaled(logits, temperature):
            normalisers[some] = scaled.logsumexp(1, keepdim=True)
            if entropy:
                entropies[some] = -scaled.sub_(normalisers[some]).exp().mul_(scaled).sum(1, keepdim=True)
        logprobs = logits[rows, targets, None].float() / temperature - normalisers[rows]
        context.save_for_backward(logits, rows, targets, normalisers, entropies, logprobs)
        context.temperature = temperature
        return torch.cat([logprobs, entropies[rows]], 1)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (logits, rows, targets, normalisers, entropies, chosen), outer = (
            context.saved_tensors,
            outer / context.temperature,
        )
        of_logprobs, of_entropy = outer.new_zeros(len(logits), 2).index_add_(0, rows, outer).split(1, 1)

        def slopes(logprobs: Tensor, at: Any) -> Tensor:
            """A log-probability moves by one-hot - p, and the entropy H by -p (log p + H). This lacks the one-hot."""
            return (logprobs + entropies[at]).mul_(-of_entropy[at]).sub_(of_logprobs[at]).mul_(logprobs.exp())

        gradient = torch.empty_like(logits)
        for some, scaled in _scaled(logits, context.temperature):
            gradient[some] = slopes(scaled.sub_(normalisers[some]), some)
        gradient[rows, targets] = (slopes(chosen, rows)[:, 0] + outer[:, 0]).to(
            gradient.dtype
        )  # summed before rounding
        return gradient, None, None, None, None


def _scaled(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    size = max(2, _CPU_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    for start in range(0, len(logits), size):
        yield slice(start, start + size), logits[start : start + size].float() / temperature
