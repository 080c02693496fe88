"""A Llama-shaped decoder layer in far fewer calls, for prefill, training and decode steps alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ttrl.models.kernels import Product

Attend = Callable[
    [Tensor, Tensor, Tensor, float], Tensor
]  # queries, keys, values: [tokens, heads, size]; and the scale
Rotation = tuple[Tensor, Tensor]
_MODELS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VLText")


def can_be_fused(layers: Sequence[torch.nn.Module]) -> bool:
    return all(type(layer).__name__.removesuffix("DecoderLayer") in _MODELS for layer in layers)


def signed(cos: Tensor, sin: Tensor) -> Rotation:
    """By token, and with the sign of the rotation in the sine."""
    first, second = sin.chunk(2, -1)
    return cos.flatten(0, 1)[:, None], torch.cat([-first, second], -1).flatten(0, 1)[:, None]


class FusedLayer:
    """It holds the adapter as it is now."""

    def __init__(self, layer: Any, product: Callable[..., Product]) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._size, self._scale = attention.head_dim, attention.scaling
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._qkv, self._out = product(attention.q_proj, attention.k_proj, attention.v_proj), product(attention.o_proj)
        self._gate, self._up, self._down = map(product, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self._activate = mlp.act_fn
        self._first_norm, self._second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []

    def __call__(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """`hidden` has a row for each token."""
        heads = self._qkv(self._first_norm(hidden)).view(len(hidden), -1, self._size)
        turned, values = heads.split(sum(self._heads), 1)  # queries and keys turn alike
        if self._head_norms:
            parts = zip(self._head_norms, turned.split(self._heads, 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1)
        turned = torch.addcmul(turned * rotation[0], turned.roll(self._size // 2, -1), rotation[1])
        queries, keys = turned.split(self._heads, 1)
        hidden = hidden + self._out(attend(queries, keys, values, self._scale))
        normed = self._second_norm(hidden)
        return hidden + self._down(self._activate(self._gate(normed)) * self._up(normed))


def _norm(module: Any) -> Product:
    return partial(rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon)
