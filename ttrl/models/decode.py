"""A decode step: one token for each row, through fused layers where the model allows it, else the stock ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ttrl.models.decoder import FULL, Decoder, run_layers
from ttrl.models.fused_layer import FusedLayer, signed
from ttrl.models.kv_cache import LeftPadded, Seating, SharedPrefixCache, join, keep_rows, mask_of_step
from ttrl.models.layer_reuse import after_window
from ttrl.models.paths import LayerPath
from ttrl.models.prefill import Prefilled
from ttrl.models.prefix_tree import PrefixTree
from ttrl.models.prompts import Prompt

Branch = tuple[Prefilled, Sequence[Prompt]]
Call = Callable[[int, Tensor], Tensor]  # of a layer, by its index. Each call of a step takes the next cache
_STEPS_BEFORE_PACKING = 8  # of the adapter. A run of short answers never pays for it


class DecodeBatch:
    """The rows still being decoded. They all make the same layer calls, those of `path`."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch], path: LayerPath, most_tokens: int) -> None:
        self._decoder, self._branches, self._path, self._most_tokens = decoder, branches, path, most_tokens
        hidden, positions = zip(*(state.last_tokens(prompts) for state, prompts in branches), strict=True)
        self.logits = decoder.logits(torch.cat(hidden))
        self._positions = torch.cat(positions).to(decoder.device)
        self.rows = torch.arange(len(self._positions), device=decoder.device)
        self._steps: FusedSteps | StockSteps | None = None

    def keep(self, kept: Tensor) -> None:
        self.rows, self._positions = self.rows[kept], self._positions[kept]
        if self._steps:
            self._steps.keep(kept)

    def feed(self, tokens: Tensor) -> None:
        decoder, path, branches = self._decoder, self._path, self._branches
        if not self._steps:  # built late: a one-token reply never needs them
            self._steps = (
                FusedSteps(decoder, branches, self._most_tokens) if decoder.is_fused else StockSteps(decoder, branches)
            )
            if len(self.rows) < sum(len(prompts) for _, prompts in branches):
                self._steps.keep(self.rows)
        layers = partial(run_layers, self._steps.begin(self._positions))
        hidden = after_window(
            path, layers(range(path.last), decoder.embed_tokens(tokens)), partial(layers, path.window)
        )
        self._positions = self._positions + 1
        self.logits = decoder.logits(layers(range(path.last, len(decoder.layers)), hidden), self._steps.head)


class FusedSteps:
    def __init__(self, decoder: Decoder, branches: Sequence[Branch], capacity: int) -> None:
        self._decoder, self._step = decoder, 0
        self._use(decoder.fused)
        self._caches: list[SharedPrefixCache] = []
        seatings: dict[object, Seating] = {}  # most layers have the same
        for sources in zip(*(state.caches for state, _ in branches), strict=True):
            distinct: list[Any] = list(dict.fromkeys(cache for _, cache in sources))  # paths share their first layers
            width = max(cache.length for cache in distinct)
            firsts = [sum(len(m.tensors[0]) for m in distinct[: distinct.index(cache)]) for _, cache in sources]
            layout = tuple(zip((tree for tree, _ in sources), firsts, strict=True))
            if layout not in seatings:
                seatings[layout] = _seating(layout, [prompts for _, prompts in branches], width, decoder.device)
            keys, values = (
                torch.cat([torch.nn.functional.pad(tensor, (0, 0, 0, width - tensor.shape[2])) for tensor in tensors])
                for tensors in zip(*(cache.tensors for cache in distinct), strict=True)
            )
            self._caches.append(SharedPrefixCache(keys, values, seatings[layout], capacity))

    def _use(self, product: Any) -> None:
        self._layers = [FusedLayer(layer, product) for layer in self._decoder.layers]
        self.head = product(self._decoder.model.get_output_embeddings())

    def keep(self, kept: Tensor) -> None:
        seatings = {seating: seating.of(kept) for seating in {cache.seating for cache in self._caches}}
        for cache in self._caches:
            cache.keep(kept, seatings[cache.seating])

    def begin(self, positions: Tensor) -> Call:
        decoder = self._decoder
        if self._step == _STEPS_BEFORE_PACKING:
            self._use(partial(decoder.fused, packed=True))
        rotation = signed(*decoder.rotations(positions[None, :, None])[FULL])
        mask, caches = mask_of_step(self._step, decoder.device), iter(self._caches)
        self._step += 1
        return lambda index, hidden: self._layers[index](hidden, rotation, partial(next(caches).attend, own_mask=mask))


def _seating(
    layout: Sequence[tuple[PrefixTree, int]], prompts: Sequence[Sequence[Prompt]], width: int, device: torch.device
) -> Seating:
    """`layout` has each branch's tree, and the number that its first lane gets."""
    lanes: list[int] = []
    visible = torch.zeros(sum(map(len, prompts)), width, dtype=torch.bool)
    for (tree, first), of_branch in zip(layout, prompts, strict=True):
        for prompt in of_branch:
            visible[len(lanes), [slot % tree.width for slot in tree.slots(prompt)]] = True
            lanes.append(first + tree.segments_of[prompt][0].lane)
    return Seating(torch.tensor(lanes, device=device), visible.to(device))


class StockSteps:
    """Each row has its own copy of its prompt, padded on the left."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch]) -> None:
        self._decoder, self.head = decoder, decoder.model.get_output_embeddings()
        everyone = [prompt for _, prompts in branches for prompt in prompts]
        self._length = max(len(prompt.ids) for prompt in everyone)
        self._padding = LeftPadded(everyone, self._length, decoder.device).padding
        rows = [(state, LeftPadded(prompts, self._length, decoder.device)) for state, prompts in branches]
        parts = [[padded.cache(*kept) for kept in state.caches] for state, padded in rows]
        self._caches = [join(layer) for layer in zip(*parts, strict=True)]

    def keep(self, kept: Tensor) -> None:
        self._padding = None if self._padding is None else self._padding[kept]
        for cache in self._caches:
            keep_rows(cache, kept)

    def begin(self, positions: Tensor) -> Call:
        self._length += 1
        decoder, caches = self._decoder, iter(self._caches)
        attention = decoder.step_attention(positions, self._padding, self._length)
        return lambda index, hidden: decoder.call_layer(index, hidden[:, None], attention, next(caches))[:, 0]
