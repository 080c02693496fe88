"""Faster ways to compute attention, LoRA and a decode step's projections. Each has a plain way to fall back on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
import transformers
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear
from transformers.activations import GELUTanh

from ttrl.models.kv_cache import additive

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch gets the plain ways
CPU_HAS_BF16 = bool(_CPU.get("avx512_bf16"))
# The fused kernel has fast bf16 code only for AMX. On other bf16 CPUs, two plain products beat it.
PRODUCTS_ARE_FASTER = CPU_HAS_BF16 and not _CPU.get("amx_tile")
_BY_PRODUCTS = "ttrl_sdpa"
_FEWEST_SCORES, _MOST_SCORES = 1 << 15, 1 << 24  # in one row of a batch
_SCORES_AT_ONCE = 1 << 20  # these stay in the CPU's cache
_LARGEST_SCORE = 64  # above it, bf16 rounds a score by a quarter or more
Product = Callable[[Tensor], Tensor]
_MOST_BYTES = 2 << 30
_USUAL_ROWS = 8


def steady_attention() -> Any:
    """Without cuDNN's kernel, which builds a graph for every new shape. Nearly each of our calls has one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attention_for(config: Any, device: torch.device, dtype: torch.dtype) -> str:
    """A model's `attn_implementation`. FlashAttention cannot take a tree's mask."""
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"
    if not (PRODUCTS_ARE_FASTER and device.type == "cpu" and dtype == torch.bfloat16):
        return "sdpa"
    transformers.AttentionInterface.register(_BY_PRODUCTS, _attention)
    transformers.AttentionMaskInterface.register(_BY_PRODUCTS, transformers.AttentionMaskInterface()["sdpa"])
    return _BY_PRODUCTS


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_causal = is_causal and attention_mask is None and query.shape[2] > 1
    mixed = (
        None
        if options.get("dropout")
        else by_products(query, key, value, attention_mask, is_causal, options.get("scaling"))
    )
    if mixed is None:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    return mixed.transpose(1, 2).contiguous(), None


def by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor | None:
    """`scaled_dot_product_attention`; or None, where that would be faster or more exact."""
    if len(query) != len(key) or not _FEWEST_SCORES <= query.shape[1:3].numel() * key.shape[2] <= _MOST_SCORES:
        return None
    (count, heads, length, size), (groups, width) = query.shape, key.shape[1:3]
    mask = torch.ones(length, width, dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        mask = (additive(mask, query.dtype) if mask.dtype == torch.bool else mask).expand(count, heads, length, width)
    queries, mixed = (query * (scale or size**-0.5)).reshape(count, groups, -1, size), []  # so no key is copied
    share, step = heads // groups, max(1, _SCORES_AT_ONCE // (queries.shape[2] * width))
    for row, parts in enumerate(zip(queries, key, value, strict=True)):
        for at, (some, keys, values) in enumerate(zip(*(part.split(step) for part in parts), strict=True)):
            scores = some @ keys.mT
            if scores.detach().amax(-1).abs().max() > _LARGEST_SCORE:
                return None
            if mask is not None:
                masked = mask[row, at * step * share : (at + 1) * step * share]
                scores = (scores.view_as(masked) + masked).view_as(scores)
            mixed.append(scores.softmax(-1) @ values)
    return torch.cat(mixed).view(count, heads, length, -1)


def is_plain_lora(layer: Any) -> bool:
    is_linear = isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear)
    return is_linear and not (layer.lora_variant or layer.merged) and not any(layer.lora_bias.values())


def use_fast_lora(module: Any) -> None:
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


def side_by_side(*layers: Any) -> Product:
    """The outputs of `layers`, joined."""
    return layers[0] if len(layers) == 1 else lambda inputs: torch.cat([layer(inputs) for layer in layers], -1)


class FusedProjections:
    """Joins projections of one input, and their adapters, for decode steps, in which a few rows meet all the weights.

    A small decoder on a CPU also gets a second copy of its weights, laid out for these steps: an ordinary product
    spends most of its time rearranging them, at every call.
    """

    def __init__(self, dtype: torch.dtype, *parts: torch.nn.Module) -> None:
        self._can_pack = _can_pack(dtype, *parts)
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


def _can_pack(dtype: torch.dtype, *parts: torch.nn.Module) -> bool:
    weights = [w for part in parts for name, w in part.named_parameters() if "lora_" not in name]
    return (
        torch.backends.mkl.is_available()
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and CPU_HAS_BF16))
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
        and all(weight.is_cpu and weight.dtype == dtype for weight in weights)
        and sum(weight.nbytes for weight in weights) <= _MOST_BYTES
    )


@torch.no_grad()
def pack_for_inference(model: Any) -> None:
    """For a model that is only ever run forward. Where it can, a product takes in the GELU after it."""
    for part in list(model.modules()) if _can_pack(model.dtype, model) else ():
        if hasattr(part, "q_proj") or hasattr(part, "fc1"):
            for layer in (layer for layer in part.children() if type(layer) is torch.nn.Linear):
                layer.forward = _pack([layer])  # type: ignore[assignment]
        if hasattr(part, "fc1") and isinstance(getattr(part, "activation_fn", None), GELUTanh):
            part.fc1.forward, part.activation_fn = partial(part.fc1.forward, then="gelu"), torch.nn.Identity()


def _active_adapters(layer: Any) -> list[str]:
    is_on = is_plain_lora(layer) and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if is_on else []


def _pack(layers: Sequence[Any]) -> Product:
    bias = torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])
    return _packed(torch.cat([layer.weight for layer in layers]), bias if bias.any() else None)


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    return partial(_product, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, then, [], "tanh" * (then == "gelu"))
