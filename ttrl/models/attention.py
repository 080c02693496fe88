"""Which attention kernel runs."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as fused

from ttrl.models.shared import additive

# The fused kernel has fast bf16 code only for AMX. On other bf16 CPUs, two plain products beat it.
PRODUCTS_ARE_FASTER = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
_FEWEST_SCORES, _MOST_SCORES = 1 << 15, 1 << 24  # in one row of a batch
_SCORES_AT_ONCE = 1 << 20  # these stay in the CPU's cache
_LARGEST_SCORE = 64  # above it, bf16 rounds a score by a quarter or more


@contextlib.contextmanager
def steady_attention() -> Iterator[None]:
    """Without cuDNN's kernel, which builds a graph for every new shape. Nearly each of our calls has one."""
    with (
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", by_products)
        if PRODUCTS_ARE_FASTER
        else contextlib.nullcontext(),
    ):
        yield


def by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, to which it leaves all that it would do more slowly or less exactly."""

    def fall_back() -> Tensor:
        return fused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    is_plain = query.is_cpu and query.dtype == torch.bfloat16 and query.dim() == 4 and not dropout_p
    is_worth_it = is_plain and _FEWEST_SCORES <= query.shape[1:3].numel() * key.shape[2] <= _MOST_SCORES
    if not is_worth_it or len(query) != len(key):
        return fall_back()
    (count, heads, length, size), (groups, width) = query.shape, key.shape[1:3]
    mask = torch.ones(length, width, dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        mask = (additive(mask, query.dtype) if mask.dtype == torch.bool else mask).expand(count, heads, length, width)
    queries, mixed = (query * (scale or size**-0.5)).reshape(count, groups, -1, size), []  # so no key is copied
    share, step = heads // groups, max(1, _SCORES_AT_ONCE // (queries.shape[2] * width))
    for row, parts in enumerate(zip(queries, key, value, strict=True)):
        for at, (some, keys, values) in enumerate(zip(*(part.split(step) for part in parts), strict=True)):
            scores = some @ keys.mT
            if scores.detach().amax(-1).abs().max() > _LARGEST_SCORE:
                return fall_back()
            if mask is not None:
                masked = mask[row, at * step * share : (at + 1) * step * share]
                scores = (scores.view_as(masked) + masked).view_as(scores)
            mixed.append(scores.softmax(-1) @ values)
    return torch.cat(mixed).view(count, heads, length, -1)
