"""What a decoder layer remembers. Each class stands in for transformers' cache during one layer's call.

The stock cache has one slot per layer and writes in place. Reused layers need a slot per pass, and shared prefixes
need states that several continuations, and autograd, can hold at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ttrl.models.prefix_tree import PrefixTree, Segment
from ttrl.models.prompts import Prompt

_GROWTH = 64
BLOCK = 64  # a row's own tokens are read in whole blocks, so shapes hold still for that many steps


class KVCache:
    """An attention layer's keys and values, [rows, heads, tokens, size]."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = list(tensors)
        self.length = tensors[0].shape[2] if tensors else 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        if not self.tensors:
            self.tensors = [keys, values]
            return keys, values
        if self.length > self.tensors[0].shape[2]:
            more = max(_GROWTH, keys.shape[2])
            self.tensors = [torch.nn.functional.pad(tensor, (0, 0, 0, more)) for tensor in self.tensors]
        self.tensors[0][:, :, start : self.length] = keys
        self.tensors[1][:, :, start : self.length] = values
        return self.tensors[0][:, :, : self.length], self.tensors[1][:, :, : self.length]


class RecurrentState:
    """A linear-attention layer's convolution window and recurrent state."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors: list[Any] = list(tensors) or [None, None]

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tensors[0]

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tensors[1]

    def is_recording_past(self, *_: Any) -> bool:
        return True  # steers the layer away from its in-place kernel

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        past = self.tensors[0]
        if past is None:
            past = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size)
        window = torch.cat([past, inputs], dim=-1)
        self.tensors[0] = window[..., -conv_kernel_size:].clone()
        return window

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        self.tensors[1] = state
        return state


class TreeStates(NamedTuple):
    """A recurrent layer's state at the end of each prompt of a tree."""

    states: RecurrentState
    rows: Mapping[Segment | None, int]


LayerCache = KVCache | RecurrentState
TreeCache = KVCache | TreeStates
_Cache = TypeVar("_Cache", bound=LayerCache)


def join(caches: Sequence[_Cache]) -> _Cache:
    """One batch from several of the same kind and length."""
    if len(caches) == 1:
        return caches[0]
    joined = (torch.cat(parts) for parts in zip(*(cache.tensors for cache in caches), strict=True))
    return cast(_Cache, type(caches[0])(*joined))


def keep_rows(cache: LayerCache, rows: Tensor) -> None:
    cache.tensors = [tensor[rows] for tensor in cache.tensors]


class LeftPadded:
    """A row for each of `prompts`, with a copy of what a layer remembers of it."""

    def __init__(self, prompts: Sequence[Prompt], width: int, device: torch.device) -> None:
        self._prompts, self.width, self._device = prompts, width, device
        self._unused = [width - len(prompt.ids) for prompt in prompts]
        self.padding = torch.tensor(self._unused, device=device) if any(self._unused) else None
        self._slots: dict[PrefixTree, Tensor] = {}

    def cache(self, tree: PrefixTree, kept: TreeCache) -> LayerCache:
        if not isinstance(kept, KVCache):
            rows = [kept.rows[tree.segments_of[prompt][-1]] for prompt in self._prompts]
            return RecurrentState(*(tensor[rows] for tensor in kept.states.tensors))
        if tree not in self._slots:
            pairs = zip(self._prompts, self._unused, strict=True)
            slots = [[0] * unused + tree.slots(prompt) for prompt, unused in pairs]
            self._slots[tree] = torch.tensor(slots, device=self._device)
        return KVCache(*(t.transpose(1, 2).flatten(0, 1)[self._slots[tree]].transpose(1, 2) for t in kept.tensors))


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


class Seating:
    """Rows of a decode step by their lane of the prefix tree, so that one product takes them all over its keys.

    `lanes` has each row's lane, and `visible` the tokens of that lane which are its prompt.
    """

    def __init__(self, lanes: Tensor, visible: Tensor) -> None:
        self._visible = visible
        self.used, self._lanes, counts = lanes.unique(return_inverse=True, return_counts=True)
        self.lanes, self.seats = len(counts), int(counts.max())
        order, numbers = self._lanes.argsort(stable=True), torch.arange(len(lanes), device=lanes.device)
        seats = torch.empty_like(order).scatter_(0, order, numbers - (counts.cumsum(0) - counts)[self._lanes[order]])
        self.places = self._lanes * self.seats + seats
        self.rows = order.new_zeros(self.lanes * self.seats).scatter_(0, self.places, numbers)  # spare seats: row 0
        self.is_in_order = torch.equal(self.rows, numbers)
        self.mask = additive(visible[self.rows], torch.float32).view(self.lanes, 1, self.seats, 1, -1)

    def of(self, kept: Tensor) -> "Seating":
        return Seating(self._lanes[kept], self._visible[kept])

    def seat(self, by_row: Tensor) -> Tensor:
        """From [rows, heads, ...] to [lanes, heads, seats, ...]."""
        by_seat = by_row if self.is_in_order else by_row[self.rows]
        return by_seat.view(self.lanes, self.seats, *by_row.shape[1:]).transpose(1, 2)

    def unseat(self, seated: Tensor) -> Tensor:
        by_seat = seated.transpose(1, 2).flatten(0, 1)
        return by_seat if self.is_in_order else by_seat[self.places]


class SharedPrefixCache:
    """A prompt's keys and values, kept once for all the rows that continue it, and each row's own.

    Keys are fp32: in bf16, a product would round the large scores that some models have.
    """

    def __init__(self, keys: Tensor, values: Tensor, seating: Seating, capacity: int) -> None:
        """`keys` and `values` are the prompts', [lanes, heads, tokens, size]."""
        self.seating, self._capacity, self._written = seating, -(-capacity // BLOCK) * BLOCK, 0
        self._prompts = [keys[seating.used].float().contiguous(), values[seating.used].contiguous()]
        self._own = self._allocate()

    def _allocate(self) -> list[Tensor]:
        return [p.new_empty(*p.shape[:2], self.seating.seats, self._capacity, p.shape[3]) for p in self._prompts]

    def keep(self, kept: Tensor, seating: Seating) -> None:
        """`seating` is that of the `kept` rows."""
        used = -(-self._written // BLOCK) * BLOCK
        written = [self.seating.unseat(own[:, :, :, :used])[kept] for own in self._own]
        if seating.lanes < self.seating.lanes:
            self._prompts = [prompts[seating.used] for prompts in self._prompts]
        self.seating = seating
        self._own = self._allocate()
        for own, rows in zip(self._own, written, strict=True):
            own[:, :, :, :used] = seating.seat(rows)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, own_mask: Tensor) -> Tensor:
        """For one new token a row. Each input is [rows, heads, size]; `own_mask` is from `mask_of_step`."""
        seating, at, used = self.seating, self._written, len(own_mask)
        self._written += 1
        for own, new in zip(self._own, (keys, values), strict=True):
            if not at % BLOCK:
                own[:, :, :, at:used] = 0
            own[:, :, :, at] = seating.seat(new)
        (prompt_keys, prompt_values), (own_keys, own_values) = self._prompts, self._own
        lanes, heads, width, size = prompt_keys.shape
        seated = seating.seat((queries.float() * scale).view(len(queries), heads, -1, size)).contiguous()
        early = (seated.view(lanes, heads, -1, size) @ prompt_keys.mT).view(*seated.shape[:-1], width)
        late = seated @ own_keys[:, :, :, :used].mT
        weights = torch.cat([early + seating.mask, late + own_mask], -1).softmax(-1).to(values.dtype)
        mixed = weights[..., width:] @ own_values[:, :, :, :used]
        mixed += (weights[..., :width].flatten(2, 3) @ prompt_values).view_as(mixed)
        return seating.unseat(mixed).flatten(1)


def mask_of_step(step: int, device: torch.device) -> Tensor:
    """Which of its own slots a row sees at `step`, counted from 0."""
    return additive(torch.arange((step // BLOCK + 1) * BLOCK, device=device) <= step, torch.float32)
