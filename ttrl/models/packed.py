"""A second copy of a small decoder's weights, laid out for a CPU's decoding steps.

With only a few rows, an ordinary product spends most of its time rearranging the weights, at every call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ttrl.models.lora import is_plain_lora

Product = Callable[[Tensor], Tensor]

_MOST_BYTES = 2 << 30
_USUAL_ROWS = 8


def side_by_side(*layers: Any) -> Product:
    """The outputs of `layers`, joined."""
    return layers[0] if len(layers) == 1 else lambda inputs: torch.cat([layer(inputs) for layer in layers], -1)


class PackedWeights:
    def __init__(self, *parts: torch.nn.Module) -> None:
        weights = [weight for part in parts for weight in part.parameters()]
        self.are_possible = (
            torch.backends.mkl.is_available()
            and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
            and sum(weight.nbytes for weight in weights) <= _MOST_BYTES
        )
        self._frozen: dict[tuple[Any, ...], Product] = {}

    def __call__(self, *layers: Any) -> Product:
        """As `side_by_side`, in one product. An adapter is merged into the copy, so that is made anew each time."""
        if not all(type(layer) is torch.nn.Linear or is_plain_lora(layer) for layer in layers):
            return side_by_side(*layers)
        if any(map(_active_adapters, layers)):
            return _pack(layers)
        if layers not in self._frozen:
            self._frozen[layers] = _pack(layers)
        return self._frozen[layers]


def _active_adapters(layer: Any) -> list[str]:
    is_on = is_plain_lora(layer) and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if is_on else []


def _pack(layers: tuple[Any, ...]) -> Product:
    weights = [sum((x.get_delta_weight(name) for name in _active_adapters(x)), x.weight) for x in layers]
    biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights), _USUAL_ROWS)
    return partial(_product, packed, torch.cat(biases) if any(map(torch.any, biases)) else None)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
