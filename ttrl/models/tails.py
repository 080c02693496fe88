"""Long replies, read as batches that attend to their prompts' tree.

In one tree, attention would cost the square of all the replies together, though none of them sees another.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import Decoder, Frame
from ttrl.models.memory import LeftPadded, PackMemory
from ttrl.models.prompts import Prompt

Tail = tuple[Prompt, tuple[int, ...]]

_SHORTEST_IN_A_BATCH = 0.75  # of its longest. The rest is padding


class _Batch:
    def __init__(self, decoder: Decoder, frame: Frame, tails: Sequence[Tail]) -> None:
        self._decoder, self._pack = decoder, frame.pack
        prompts, count = [prompt for prompt, _ in tails], len(tails[0][1])
        self._prompts = LeftPadded(prompts, max(len(prompt.ids) for prompt in prompts), decoder.device)
        positions = frame.positions[0].flatten()[frame.pack.last_slots(prompts)].to(decoder.device) + 1
        self._attention = decoder.step_attention(positions, self._prompts.padding, self._prompts.width + count, count)
        self.ids = torch.tensor([ids + (0,) * (count - len(ids)) for _, ids in tails], device=decoder.device)

    def layer(self, index: int, hidden: Tensor, memory: PackMemory) -> Tensor:
        with self._decoder.differentiable(index):
            return self._decoder.call_layer(index, hidden, self._attention, self._prompts.memory(self._pack, memory))


def tail_states(decoder: Decoder, frame: Frame, tails: Sequence[Tail], checkpointing: bool) -> list[Tensor]:
    """The last layer's output at the end of each prompt, and at each token of its tail. `frame` holds the prompts."""
    groups = list(_of_like_length(tail for tail in dict.fromkeys(tails) if tail[1]))
    batches = [_Batch(decoder, frame, group) for group in groups]

    def layer(index: int, hidden: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
        hidden, memory = decoder.run_layer(index, hidden, frame)
        return hidden, *(batch.layer(index, part, memory) for batch, part in zip(batches, rows, strict=True))

    states = decoder.embed(frame), *(decoder.embed_tokens(batch.ids) for batch in batches)
    for index in range(len(decoder.layers)):
        states = checkpoint(layer, index, *states, use_reentrant=False) if checkpointing else layer(index, *states)
    ends = states[0].flatten(0, 1)[frame.pack.last_slots([prompt for prompt, _ in tails]).to(decoder.device)].split(1)
    rows = {
        tail: row[: len(tail[1])]
        for group, part in zip(groups, states[1:], strict=True)
        for tail, row in zip(group, part, strict=True)
    }
    return [torch.cat([end, rows[tail]]) if tail[1] else end for tail, end in zip(tails, ends, strict=True)]


def _of_like_length(tails: Iterable[Tail]) -> Iterator[list[Tail]]:
    """The longest first."""
    left = sorted(tails, key=lambda tail: -len(tail[1]))
    while left:
        count = sum(len(ids) >= _SHORTEST_IN_A_BATCH * len(left[0][1]) for _, ids in left)
        yield left[:count]
        left = left[count:]
