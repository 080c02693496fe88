"""A second copy of a small decoder's weights, laid out for a CPU's decoding steps.

With only a few rows, an ordinary product spends most of its time rearranging the weights, at every call.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

_MOST_BYTES = 2 << 30
_USUAL_ROWS = 8


class PackedWeights:
    def __init__(self, *parts: torch.nn.Module) -> None:
        self._parts = parts
        self._packed: dict[torch.nn.Linear, Tensor] | None = None

    def _pack(self) -> dict[torch.nn.Linear, Tensor]:
        layers = [
            layer
            for part in self._parts
            for name, layer in part.named_modules()
            if type(layer) is torch.nn.Linear and "lora_" not in name and "forward" not in vars(layer)
        ]
        suits = all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
        if not (suits and torch.backends.mkl.is_available()) or sum(x.weight.nbytes for x in layers) > _MOST_BYTES:
            return {}
        frozen = (layer for layer in layers if not layer.weight.requires_grad)
        return {layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS) for layer in frozen}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self._packed is None:
            self._packed = self._pack()
        for layer, weight in self._packed.items():
            vars(layer)["forward"] = partial(_product, weight, layer.bias)
        try:
            yield
        finally:
            for layer in self._packed:
                del layer.forward


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
