"""What a decoder layer remembers. Each class stands in for transformers' cache during one layer's call.

The stock cache has one slot per layer and writes in place. Reused layers need a slot per pass, and shared prefixes
need states that several continuations, and autograd, can hold at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ttrl.models.pack import Pack, Run
from ttrl.models.prompts import Prompt

_GROWTH = 64


class KeyValues:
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


class Recurrence:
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


Memory = KeyValues | Recurrence
PackMemory = KeyValues | dict[Run, Recurrence]


def join(memories: Sequence[Memory]) -> Memory:
    """One batch from several of the same kind and length."""
    if len(memories) == 1:
        return memories[0]
    return type(memories[0])(*(torch.cat(parts) for parts in zip(*(m.tensors for m in memories), strict=True)))


def keep_rows(memory: Memory, rows: Tensor) -> None:
    memory.tensors = [tensor[rows] for tensor in memory.tensors]


class LeftPadded:
    """A row for each of `prompts`, with a copy of what a layer remembers of it."""

    def __init__(self, prompts: Sequence[Prompt], width: int, device: torch.device) -> None:
        self._prompts, self.width, self._device = prompts, width, device
        self._unused = [width - len(prompt.ids) for prompt in prompts]
        self.padding = torch.tensor(self._unused, device=device) if any(self._unused) else None
        self._slots: dict[Pack, Tensor] = {}

    def memory(self, pack: Pack, kept: PackMemory) -> Memory:
        if not isinstance(kept, KeyValues):
            return join([Recurrence(*kept[pack.runs_of[prompt][-1]].tensors) for prompt in self._prompts])
        if pack not in self._slots:
            pairs = zip(self._prompts, self._unused, strict=True)
            rows = [torch.nn.functional.pad(pack.slots(prompt), (unused, 0)) for prompt, unused in pairs]
            self._slots[pack] = torch.stack(rows).to(self._device)
        return KeyValues(*(t.transpose(1, 2).flatten(0, 1)[self._slots[pack]].transpose(1, 2) for t in kept.tensors))
