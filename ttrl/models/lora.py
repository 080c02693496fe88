"""A leaner call for PEFT's LoRA layers. Their weights, and what is saved, stay PEFT's."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear


def is_plain_lora(layer: Any) -> bool:
    is_linear = isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear)
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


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
    narrow = linear(layer.lora_dropout[name](inputs) if layer.training else inputs, down)
    return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), up.T, alpha=layer.scaling[name]).view_as(output)
