"""Faster ways to compute attention, LoRA and a decode step's projections. Each has a plain way to fall back on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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
Swaps = dict[Any, Callable[..., Any]]  # by module, what stands in for its forward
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
            lowest, highest = scores.detach().aminmax()
            if highest > _LARGEST_SCORE or (lowest < -_LARGEST_SCORE and scores.amax(-1).min() < -_LARGEST_SCORE):
                return None
            if mask is not None:
                masked = mask[row, at * step * share : (at + 1) * step * share]
                scores = (scores.view_as(masked) + masked).view_as(scores)
            mixed.append(scores.softmax(-1) @ values)
    return torch.cat(mixed).view(count, heads, length, -1)


def attend_in_windows(
    module: Any, hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **_: Any
) -> Tensor:
    """Qwen2.5-VL's vision attention, in one call. The stock one makes a call for each of a photo's 80 windows."""
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

    query, key, value = module.qkv(hidden_states).view(len(hidden_states), 3, module.num_heads, -1).unbind(1)
    slots, mask, places = _windows(cu_seqlens)
    heads = (
        part[slots].transpose(1, 2) for part in (*apply_rotary_pos_emb_vision(query, key, *position_embeddings), value)
    )
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)  # type: ignore[misc]
    return module.proj(mixed.transpose(1, 2).flatten(0, 1)[places].flatten(1))


@functools.lru_cache(2)  # a tensor is known by its identity, and the layers share two
def _windows(bounds: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each window's tokens, padded; which of them are real; and where each token then lies."""
    starts, lengths = (host := bounds.cpu().long())[:-1, None], host.diff()[:, None]
    is_real = (steps := torch.arange(int(lengths.max()))) < lengths
    mask = None if is_real.all() else is_real[:, None, None].to(bounds.device)
    return ((starts + steps) * is_real).to(bounds.device), mask, is_real.flatten().nonzero()[:, 0].to(bounds.device)


def is_plain_lora(layer: Any) -> bool:
    is_linear = isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear)
    is_linear = is_linear and len(layer.active_adapters) == 1
    return is_linear and not (layer.lora_variant or layer.merged) and not any(layer.lora_bias.values())


def use_fast_lora(module: Any) -> None:
    """Multiply in the activations' precision, as autocast would. PEFT casts every input up to the fp32 weights."""
    for layer in module.modules():
        if is_plain_lora(layer):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    output = layer.base_layer(inputs)
    return output + _update(layer, inputs).to(output.dtype) if _active_adapters(layer) else output


def _update(layer: Any, inputs: Tensor) -> Tensor:
    down, up = (matrix.to(inputs.dtype) for matrix in _low_rank(layer))
    if 0 < (chance := _dropout(layer)) < 1 and inputs.is_cpu:
        kept = _kept(inputs.shape, chance).view(torch.uint8).to(inputs.dtype)  # a bool is cast slowly, and twice
        inputs, down = inputs * kept, down / (1 - chance)
    elif chance:
        inputs = torch.dropout(inputs, chance, True)
    return linear(linear(inputs, down), up)


def _dropout(layer: Any) -> float:
    return sum(getattr(layer.lora_dropout[name], "p", 0) * layer.training for name in _active_adapters(layer))


def _kept(shape: torch.Size, chance: float) -> Tensor:
    """Dropout's mask, which torch draws slowly on a CPU. Its seed is torch's, so a recomputation agrees."""
    bits = numpy.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-shape.numel() // 4)).view("uint16")
    return torch.from_numpy(bits[: shape.numel()] >= int(chance * (1 << 16))).view(shape)


def side_by_side(*layers: Any) -> Product:
    """The outputs of `layers`, joined."""
    return layers[0] if len(layers) == 1 else lambda inputs: torch.cat([layer(inputs) for layer in layers], -1)


class FusedProjections:
    """Joins projections of one input, and their adapters. The input has a row for each token.

    A small decoder on a CPU also gets a copy of its weights for inference, in the layout that products want: an
    ordinary product rearranges them at every call.
    """

    def __init__(self, dtype: torch.dtype, *parts: torch.nn.Module) -> None:
        self._can_pack = _can_pack(dtype, *parts)
        self._dtype = dtype
        self.forget()

    def forget(self) -> None:
        """Call when the frozen weights may change, as they do when some kinds of adapter are loaded."""
        self._frozen: dict[tuple[Any, ...], Product] = {}

    def __call__(self, *layers: Any, packed: bool = False) -> Product:
        """As `side_by_side`, with the adapter as it is now. That is not merged: bf16 would round most of it away."""
        if not all(type(layer) is torch.nn.Linear or is_plain_lora(layer) for layer in layers):
            return side_by_side(*layers)
        bases = tuple(getattr(layer, "base_layer", layer) for layer in layers)
        frozen = side_by_side(*bases)
        if self._can_pack and not torch.is_grad_enabled():
            frozen = self._frozen[bases] = self._frozen.get(bases) or _pack(bases)
        if not any(map(_active_adapters, layers)):
            return frozen
        if any(map(_dropout, filter(_active_adapters, layers))):  # each layer has a mask of its own
            return lambda inputs: frozen(inputs) + side_by_side(*(partial(_update, one) for one in layers))(inputs)
        downs, ups = zip(*(_low_rank(layer) for layer in layers), strict=True)
        down, up = (downs[0], ups[0]) if len(layers) == 1 else (torch.cat(downs), torch.block_diag(*ups))
        down, up = down.to(self._dtype), up.to(self._dtype)
        if packed and self._can_pack:
            narrow, widen = _packed(down, None), _packed(up, None)
            return lambda inputs: frozen(inputs).add_(widen(narrow(inputs)))
        return lambda inputs: frozen(inputs).addmm_(linear(inputs, down), up.T)


def _low_rank(layer: Any) -> tuple[Tensor, Tensor]:
    if not (names := _active_adapters(layer)):
        return layer.weight.new_empty(0, layer.in_features), layer.weight.new_empty(layer.out_features, 0)
    (name,) = names
    return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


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
def packed_for_inference(parts: Sequence[Any]) -> Swaps:
    """For the modules of an encoder, which is only run forward. Where it can, a product takes in the GELU after it."""
    blocks = [part for part in parts if any(hasattr(part, name) for name in ("q_proj", "qkv", "fc1", "linear_fc1"))]
    layers = [layer for part in blocks for layer in part.children() if type(layer) is torch.nn.Linear]
    if not layers or not _can_pack(layers[0].weight.dtype, *layers):
        return {}
    swaps: Swaps = {layer: _pack([layer]) for layer in layers}
    for part in blocks:
        if getattr(part, "fc1", None) in swaps and isinstance(getattr(part, "activation_fn", None), GELUTanh):
            swaps |= {part.fc1: partial(swaps[part.fc1], then="gelu"), part.activation_fn: lambda inputs: inputs}
    return swaps


@contextlib.contextmanager
def swapped(swaps: Swaps) -> Iterator[None]:
    """Only for the time being: an adapter may yet be put around these layers."""
    for part, forward in (own := {part: one for part, one in swaps.items() if "forward" not in vars(part)}).items():
        vars(part)["forward"] = forward
    try:
        yield
    finally:
        for part in own:
            del vars(part)["forward"]


def _active_adapters(layer: Any) -> list[str]:
    is_on = isinstance(layer, LoraLayer) and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if is_on else []


def _pack(layers: Sequence[Any]) -> Product:
    bias = torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])
    return _packed(torch.cat([layer.weight for layer in layers]), bias if bias.any() else None)


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    return partial(_product, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, then, [], "tanh" * (then == "gelu"))
