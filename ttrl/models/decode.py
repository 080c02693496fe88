"""A decode step: one token for each row, through fused layers where the model allows it, else the stock ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ttrl.models.decoder import FULL, Decoder, run_layers
from ttrl.models.kernels import Product, side_by_side
from ttrl.models.kv_cache import LeftPadded, Seating, SharedPrefixCache, join, keep_rows, mask_of_step
from ttrl.models.layer_reuse import after_window
from ttrl.models.paths import LayerPath
from ttrl.models.prefill import Prefilled
from ttrl.models.prefix_tree import PrefixTree
from ttrl.models.prompts import Prompt

Branch = tuple[Prefilled, Sequence[Prompt]]
Call = Callable[[int, Tensor], Tensor]  # of a layer, by its index. Each call of a step takes the next cache
_STEPS_BEFORE_PACKING = 8  # a run of short answers never pays for it
_MODELS = ("Llama", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")


class DecodeBatch:
    """The rows still being decoded. They all make the same layer calls, those of `path`."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch], path: LayerPath, most_tokens: int) -> None:
        self._decoder, self._branches, self._path, self._most_tokens = decoder, branches, path, most_tokens
        hidden, positions = zip(*(state.last_tokens(prompts) for state, prompts in branches), strict=True)
        self.logits = decoder.logits(torch.cat(hidden))
        self._positions = torch.cat(positions).to(decoder.device)
        self.rows = torch.arange(len(self._positions), device=decoder.device)
        self._steps: FusedSteps | StockSteps | None = None

    def keep(self, kept: Tensor) -> None:
        self.rows, self._positions = self.rows[kept], self._positions[kept]
        if self._steps:
            self._steps.keep(kept)

    def feed(self, tokens: Tensor) -> None:
        decoder, path, branches = self._decoder, self._path, self._branches
        if not self._steps:  # built late: a one-token reply never needs them
            is_fused = set(decoder.kinds) == {FULL} and can_be_fused(decoder.layers)
            self._steps = (
                FusedSteps(decoder, branches, self._most_tokens) if is_fused else StockSteps(decoder, branches)
            )
            if len(self.rows) < sum(len(prompts) for _, prompts in branches):
                self._steps.keep(self.rows)
        layers = partial(run_layers, self._steps.begin(self._positions))
        hidden = after_window(
            path, layers(range(path.last), decoder.embed_tokens(tokens)), partial(layers, path.window)
        )
        self._positions = self._positions + 1
        self.logits = decoder.logits(layers(range(path.last, len(decoder.layers)), hidden), self._steps.head)


class FusedSteps:
    def __init__(self, decoder: Decoder, branches: Sequence[Branch], capacity: int) -> None:
        self._decoder, self._step = decoder, 0
        self._use(side_by_side)
        self._caches: list[SharedPrefixCache] = []
        seatings: dict[object, Seating] = {}  # most layers have the same
        for sources in zip(*(state.caches for state, _ in branches), strict=True):
            distinct: list[Any] = list(dict.fromkeys(cache for _, cache in sources))  # paths share their first layers
            width = max(cache.length for cache in distinct)
            firsts = [sum(len(m.tensors[0]) for m in distinct[: distinct.index(cache)]) for _, cache in sources]
            layout = tuple(zip((tree for tree, _ in sources), firsts, strict=True))
            if layout not in seatings:
                seatings[layout] = _seating(layout, [prompts for _, prompts in branches], width, decoder.device)
            keys, values = (
                torch.cat([torch.nn.functional.pad(tensor, (0, 0, 0, width - tensor.shape[2])) for tensor in tensors])
                for tensors in zip(*(cache.tensors for cache in distinct), strict=True)
            )
            self._caches.append(SharedPrefixCache(keys, values, seatings[layout], capacity))

    def _use(self, product: Any) -> None:
        self._layers = [FusedLayer(layer, product) for layer in self._decoder.layers]
        self.head = product(self._decoder.model.get_output_embeddings())

    def keep(self, kept: Tensor) -> None:
        seatings = {seating: seating.of(kept) for seating in {cache.seating for cache in self._caches}}
        for cache in self._caches:
            cache.keep(kept, seatings[cache.seating])

    def begin(self, positions: Tensor) -> Call:
        decoder = self._decoder
        if self._step == _STEPS_BEFORE_PACKING:
            self._use(decoder.fused)
        cos, sin = decoder.rotations(positions[None, :, None])[FULL]
        step, caches = StepInputs.of(cos, sin, mask_of_step(self._step, decoder.device)), iter(self._caches)
        self._step += 1
        return lambda index, hidden: self._layers[index](hidden, step, next(caches))


def _seating(
    layout: Sequence[tuple[PrefixTree, int]], prompts: Sequence[Sequence[Prompt]], width: int, device: torch.device
) -> Seating:
    """`layout` has each branch's tree, and the number that its first lane gets."""
    lanes: list[int] = []
    visible = torch.zeros(sum(map(len, prompts)), width, dtype=torch.bool)
    for (tree, first), of_branch in zip(layout, prompts, strict=True):
        for prompt in of_branch:
            visible[len(lanes), tree.slots(prompt) % tree.width] = True
            lanes.append(first + tree.segments_of[prompt][0].lane)
    return Seating(torch.tensor(lanes, device=device), visible.to(device))


class StockSteps:
    """Each row has its own copy of its prompt, padded on the left."""

    def __init__(self, decoder: Decoder, branches: Sequence[Branch]) -> None:
        self._decoder, self.head = decoder, decoder.model.get_output_embeddings()
        everyone = [prompt for _, prompts in branches for prompt in prompts]
        self._length = max(len(prompt.ids) for prompt in everyone)
        self._padding = LeftPadded(everyone, self._length, decoder.device).padding
        rows = [(state, LeftPadded(prompts, self._length, decoder.device)) for state, prompts in branches]
        parts = [[padded.cache(*kept) for kept in state.caches] for state, padded in rows]
        self._caches = [join(layer) for layer in zip(*parts, strict=True)]

    def keep(self, kept: Tensor) -> None:
        self._padding = None if self._padding is None else self._padding[kept]
        for cache in self._caches:
            keep_rows(cache, kept)

    def begin(self, positions: Tensor) -> Call:
        self._length += 1
        decoder, caches = self._decoder, iter(self._caches)
        attention = decoder.step_attention(positions, self._padding, self._length)
        return lambda index, hidden: decoder.call_layer(index, hidden[:, None], attention, next(caches))[:, 0]


def can_be_fused(layers: Sequence[torch.nn.Module]) -> bool:
    """A caller's hooks expect the stock calls."""
    return all(type(layer).__name__.removesuffix("DecoderLayer") in _MODELS for layer in layers) and not any(
        part._forward_hooks or part._forward_pre_hooks for layer in layers for part in layer.modules()
    )


@dataclass(frozen=True)
class StepInputs:
    """What all the layers share."""

    cos: Tensor
    sin: Tensor  # with the sign of the rotation in it
    own_mask: Tensor

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor, own_mask: Tensor) -> "StepInputs":
        first, second = sin.chunk(2, -1)
        return cls(cos, torch.cat([-first, second], -1), own_mask)


class FusedLayer:
    """A Llama-shaped layer in far fewer calls. For a few rows, calls cost as much as the weights."""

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

    def __call__(self, hidden: Tensor, step: StepInputs, cache: SharedPrefixCache) -> Tensor:
        heads = self._qkv(self._first_norm(hidden)).view(len(hidden), -1, self._size)
        turned, values = heads.split(sum(self._heads), 1)  # queries and keys turn alike
        if self._head_norms:
            parts = zip(self._head_norms, turned.split(self._heads, 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1)
        turned = torch.addcmul(turned * step.cos, turned.roll(self._size // 2, -1), step.sin)
        queries, keys = turned.split(self._heads, 1)
        hidden = hidden + self._out(cache.attend(queries, keys, values, self._scale, step.own_mask))
        gate, up = self._gate_up(self._second_norm(hidden)).chunk(2, -1)
        return hidden + self._down(self._activate(gate) * up)


def _norm(module: Any) -> Product:
    return partial(rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon)
