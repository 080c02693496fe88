"""Products for decoding steps, in which a few rows meet all the weights.

Projections of one input are joined, and so are their adapters. A small decoder on a CPU also gets a second copy of its
weights, laid out for these steps: an ordinary product spends most of its time rearranging them, at every call.
"""

from collections.abc import Callable, Sequence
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
    def __init__(self, dtype: torch.dtype, *parts: torch.nn.Module) -> None:
        weights = [w for part in parts for name, w in part.named_parameters() if "lora_" not in name]
        has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
        self._can_pack = (
            torch.backends.mkl.is_available()
            and has_kernels
            and all(weight.is_cpu and weight.dtype == dtype for weight in weights)
            and sum(weight.nbytes for weight in weights) <= _MOST_BYTES
        )
        self._dtype = dtype
        self._frozen: dict[tuple[Any, ...], Product] = {}

    def __call__(self, *layers: Any) -> Product:
        """As `side_by_side`, with the adapter as it is now. That is not merged: bf16 would round most of it away."""
        if not all(type(layer) is torch.nn.Linear or is_plain_lora(layer) for layer in layers):
            return side_by_side(*layers)
        bases = tuple(getattr(layer, "base_layer", layer) for layer in layers)
        if bases not in self._frozen:
            self._frozen[bases] = _pack(bases) if self._can_pack else side_by_side(*bases)
        frozen = self._frozen[bases]
        if not any(map(_active_adapters, layers)):
            return frozen
        downs, ups = zip(*(self._low_rank(layer) for layer in layers), strict=True)
        down, up = (self._times(matrix) for matrix in (torch.cat(downs), torch.block_diag(*ups)))
        return lambda inputs: frozen(inputs).add_(up(down(inputs)))

    def _low_rank(self, layer: Any) -> tuple[Tensor, Tensor]:
        names, nothing = _active_adapters(layer), torch.empty(0, dtype=self._dtype, device=layer.weight.device)
        downs = [nothing.view(0, layer.in_features), *(layer.lora_A[name].weight for name in names)]
        ups = [nothing.view(layer.out_features, 0), *(layer.lora_B[n].weight * layer.scaling[n] for n in names)]
        return torch.cat(downs).to(self._dtype), torch.cat(ups, 1).to(self._dtype)

    def _times(self, weight: Tensor) -> Product:
        return _packed(weight, None) if self._can_pack else partial(torch.nn.functional.linear, weight=weight)


def _active_adapters(layer: Any) -> list[str]:
    is_on = is_plain_lora(layer) and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if is_on else []


def _pack(layers: Sequence[Any]) -> Product:
    bias = torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])
    return _packed(torch.cat([layer.weight for layer in layers]), bias if bias.any() else None)


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    return partial(_product, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
