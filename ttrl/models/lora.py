"""A leaner call for PEFT's LoRA layers. Their weights, and what is saved, stay PEFT's."""

from functools import partial
from typing import Any

import numpy
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear


def is_plain_lora(layer: Any) -> bool:
    is_linear = isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear)
    return is_linear and not (layer.lora_variant or layer.merged) and not any(layer.lora_bias.values())


def use_lean_lora(module: Any) -> None:
    """Multiply in the activations' precision, as autocast would. PEFT casts every input up to the fp32 weights."""
    for layer in module.modules():
        if is_plain_lora(layer):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    output = layer.base_layer(inputs)
    if layer.disable_adapters:
        return output
    (name,) = layer.active_adapters
    down, up = layer.lora_A[name].weight.to(output.dtype), layer.lora_B[name].weight.to(output.dtype)
    scale, chance = layer.scaling[name], getattr(layer.lora_dropout[name], "p", 0) if layer.training else 0
    if 0 < chance < 1 and inputs.is_cpu:
        inputs, scale = inputs * _kept(inputs.shape, chance), scale / (1 - chance)
    elif chance:
        inputs = layer.lora_dropout[name](inputs)
    narrow = linear(inputs, down) * scale
    return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), up.T).view_as(output)


def _kept(shape: torch.Size, chance: float) -> Tensor:
    """Dropout's mask, which torch draws slowly on a CPU. Its seed is torch's, so a recomputation agrees."""
    bits = numpy.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-shape.numel() // 4)).view("uint16")
    return torch.from_numpy(bits[: shape.numel()] >= int(chance * (1 << 16))).view(shape)
