"""A decoding step of a Llama-shaped layer in far fewer calls. For a few rows, calls cost as much as the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ttrl.models.packed import Product
from ttrl.models.shared import SharedKeyValues

_MODELS = ("Llama", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")


def can_be_lean(layers: Sequence[torch.nn.Module]) -> bool:
    """A caller's hooks expect the stock calls."""
    return all(type(layer).__name__.removesuffix("DecoderLayer") in _MODELS for layer in layers) and not any(
        part._forward_hooks or part._forward_pre_hooks for layer in layers for part in layer.modules()
    )


@dataclass(frozen=True)
class Step:
    """What all the layers share."""

    cos: Tensor
    sin: Tensor  # with the sign of the rotation in it
    own_mask: Tensor

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor, own_mask: Tensor) -> "Step":
        first, second = sin.chunk(2, -1)
        return cls(cos, torch.cat([-first, second], -1), own_mask)


class LeanLayer:
    def __init__(self, layer: Any, product: Callable[..., Product]) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._size, self._scale = attention.head_dim, attention.scaling
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._qkv, self._out = product(attention.q_proj, attention.k_proj, attention.v_proj), product(attention.o_proj)
        self._gate_up, self._down, self._activate = (
            product(mlp.gate_proj, mlp.up_proj),
            product(mlp.down_proj),
            mlp.act_fn,
        )
        self._first_norm, self._second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []

    def __call__(self, hidden: Tensor, step: Step, memory: SharedKeyValues) -> Tensor:
        heads = self._qkv(self._first_norm(hidden)).view(len(hidden), -1, self._size)
        turned, values = heads.split(sum(self._heads), 1)  # queries and keys turn alike
        if self._head_norms:
            parts = zip(self._head_norms, turned.split(self._heads, 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1)
        turned = torch.addcmul(turned * step.cos, turned.roll(self._size // 2, -1), step.sin)
        queries, keys = turned.split(self._heads, 1)
        hidden = hidden + self._out(memory.attend(queries, keys, values, self._scale, step.own_mask))
        gate, up = self._gate_up(self._second_norm(hidden)).chunk(2, -1)
        return hidden + self._down(self._activate(gate) * up)


def _norm(module: Any) -> Product:
    return partial(rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon)
