"""The layer calls of a decoding step, and what they remember: lean for the layers that allow it, else stock."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ttrl.models.decoder import FULL, Decoder
from ttrl.models.lean import LeanLayer, Step, can_be_lean
from ttrl.models.memory import LeftPadded, join, keep_rows
from ttrl.models.pack import Pack
from ttrl.models.packed import side_by_side
from ttrl.models.prompts import Prompt
from ttrl.models.shared import Seating, SharedKeyValues, mask_of_step
from ttrl.rollouts.prefill import Stream

Branch = tuple[Stream, Sequence[Prompt]]
Call = Callable[[int, Tensor], Tensor]  # of a layer, by its index. Each call of a step takes the next memory

_STEPS_BEFORE_PACKING = 8  # a run of short answers never pays for it


def steps_for(decoder: Decoder, branches: Sequence[Branch], capacity: int) -> "LeanSteps | StockSteps":
    is_lean = set(decoder.kinds) == {FULL} and can_be_lean(decoder.layers)
    return LeanSteps(decoder, branches, capacity) if is_lean else StockSteps(decoder, branches)


class LeanSteps:
    def __init__(self, decoder: Decoder, branches: Sequence[Branch], capacity: int) -> None:
        self._decoder, self._step = decoder, 0
        self._use(side_by_side)
        self._memories: list[SharedKeyValues] = []
        seatings: dict[object, Seating] = {}  # most layers have the same
        for sources in zip(*(stream.memories for stream, _ in branches), strict=True):
            distinct: list[Any] = list(dict.fromkeys(memory for _, memory in sources))  # paths share their first layers
            width = max(memory.length for memory in distinct)
            firsts = [sum(len(m.tensors[0]) for m in distinct[: distinct.index(memory)]) for _, memory in sources]
            layout = tuple(zip((pack for pack, _ in sources), firsts, strict=True))
            if layout not in seatings:
                seatings[layout] = _seating(layout, [prompts for _, prompts in branches], width, decoder.device)
            keys, values = (
                torch.cat([torch.nn.functional.pad(tensor, (0, 0, 0, width - tensor.shape[2])) for tensor in tensors])
                for tensors in zip(*(memory.tensors for memory in distinct), strict=True)
            )
            self._memories.append(SharedKeyValues(keys, values, seatings[layout], capacity))

    def _use(self, product: Any) -> None:
        self._layers = [LeanLayer(layer, product) for layer in self._decoder.layers]
        self.head = product(self._decoder.model.get_output_embeddings())

    def keep(self, kept: Tensor) -> None:
        seatings = {seating: seating.of(kept) for seating in {memory.seating for memory in self._memories}}
        for memory in self._memories:
            memory.keep(kept, seatings[memory.seating])

    def begin(self, positions: Tensor) -> Call:
        decoder = self._decoder
        if self._step == _STEPS_BEFORE_PACKING:
            self._use(decoder.packed)
        cos, sin = decoder.rotations(positions[None, :, None])[FULL]
        step, memories = Step.of(cos, sin, mask_of_step(self._step, decoder.device)), iter(self._memories)
        self._step += 1
        return lambda index, hidden: self._layers[index](hidden, step, next(memories))


def _seating(
    layout: Sequence[tuple[Pack, int]], prompts: Sequence[Sequence[Prompt]], width: int, device: torch.device
) -> Seating:
    """`layout` has each branch's pack, and the number that its first lane gets."""
    lanes: list[int] = []
    visible = torch.zeros(sum(map(len, prompts)), width, dtype=torch.bool)
    for (pack, first), of_branch in zip(layout, prompts, strict=True):
        for prompt in of_branch:
            visible[len(lanes), pack.slots(prompt) % pack.width] = True
            lanes.append(first + pack.runs_of[prompt][0].lane)
    return Seating(torch.tensor(lanes, device=device), visible.to(device))


class StockSteps:
    """Each row has its own copy of its prompt, padded on the left."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch]) -> None:
        self._decoder, self.head = decoder, decoder.model.get_output_embeddings()
        everyone = [prompt for _, prompts in branches for prompt in prompts]
        self._length = max(len(prompt.ids) for prompt in everyone)
        self._padding = LeftPadded(everyone, self._length, decoder.device).padding
        rows = [(stream, LeftPadded(prompts, self._length, decoder.device)) for stream, prompts in branches]
        parts = [[padded.memory(*kept) for kept in stream.memories] for stream, padded in rows]
        self._memories = [join(layer) for layer in zip(*parts, strict=True)]

    def keep(self, kept: Tensor) -> None:
        self._padding = None if self._padding is None else self._padding[kept]
        for memory in self._memories:
            keep_rows(memory, kept)

    def begin(self, positions: Tensor) -> Call:
        self._length += 1
        decoder, memories = self._decoder, iter(self._memories)
        attention = decoder.step_attention(positions, self._padding, self._length)
        return lambda index, hidden: decoder.call_layer(index, hidden[:, None], attention, next(memories))[:, 0]
