"""Calls the stock decoder layers one at a time, which is what layer reuse and prefix sharing both need."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.data.images import Picture
from ttrl.models.encoder import ImageEncoder
from ttrl.models.families import Family, layers_of
from ttrl.models.fused_layer import FusedLayer, Rotation, can_be_fused, signed
from ttrl.models.kernels import FusedProjections, Product
from ttrl.models.kv_cache import KVCache, LayerCache, TreeCache, additive
from ttrl.models.prefix_tree import PrefixTree, image_end
from ttrl.models.prompts import Prompt
from ttrl.models.recurrence import Recurrence

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MOST_CPU_ACTIVATIONS = 6 << 30  # a container may have far less memory than its host shows


@dataclass(frozen=True)
class LayerInputs:
    """The inputs of a layer other than its hidden states, by layer kind."""

    masks: dict[str, Tensor | None]
    rotations: dict[str, Any]
    is_fused: bool

    @functools.cached_property
    def signed_rotation(self) -> Rotation:
        return signed(*self.rotations[FULL])


@dataclass(frozen=True)
class TreeInputs:
    """A tree, with all that the layers need to run over it."""

    tree: PrefixTree
    attention: LayerInputs
    positions: Tensor  # [axes, lanes, tokens], on the CPU
    is_image: Tensor
    deepstack: list[Tensor]
    recurrence: Recurrence | None


def run_layers(call: Callable[[int, Any], Any], layers: Iterable[int], state: Any, room: float = math.inf) -> Any:
    """The one pass through the layers. Those whose activations would not fit in `room` bytes are recomputed.

    It checkpoints around `call`: a layer's own checkpointing would drop its cache.
    """
    size = 0
    for number, index in enumerate(layers, start=1):
        if number * size >= room:
            state = checkpoint(call, index, state, use_reentrant=False)
        elif number <= 2 and room < math.inf:  # the first keeps less, as its input needs no gradient
            with kept_for_backward() as kept:
                state = call(index, state)
            size = max(size, sum(kept.values()))
        else:
            state = call(index, state)
    return state


@contextlib.contextmanager
def kept_for_backward() -> Iterator[dict[int, int]]:
    """The bytes of each activation that autograd keeps."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            sizes[id(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


class Unfit(Exception):
    """Why the fast engine cannot run a model."""


class AnyDecoder:
    def __init__(self, model: Any, encoder: ImageEncoder) -> None:
        self.model, self.encoder, self.layers = model, encoder, layers_of(model)
        self.config = model.config.get_text_config()
        self.device, self.dtype = model.device, model.get_input_embeddings().weight.dtype

    @property
    def is_fused(self) -> bool:
        return False

    def prepare(self, picture: Picture) -> Tensor | None:
        """Raises if it cannot be read. Gives how it looks to the vision tower, if that is known."""
        picture.load(1)
        return None

    def narrow_logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def room(self, checkpointing: bool | None) -> float:
        """The bytes that a pass may keep for its backward pass. With `checkpointing` None, a share of the memory."""
        if not torch.is_grad_enabled() or checkpointing is not None:
            return 0 if checkpointing and torch.is_grad_enabled() else math.inf
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            return (total - torch.cuda.memory_allocated(self.device)) / 2
        return min(psutil.virtual_memory().available // 3, _MOST_CPU_ACTIVATIONS)


class Decoder(AnyDecoder):
    def __init__(self, model: Any, family: Family, encoder: ImageEncoder) -> None:
        super().__init__(model, encoder)
        self.family, self._text = family, model.get_decoder()
        self._norm, self._rotary = self._text.norm, self._text.rotary_emb
        self._window: int = getattr(self.config, "sliding_window", None) or 0
        self.kinds = getattr(self.config, "layer_types", None) or [SLIDING if self._window else FULL] * len(self.layers)
        if unknown := set(self.kinds) - {FULL, SLIDING, LINEAR}:
            raise Unfit(f"it has {unknown.pop()} layers")
        if getattr(self.config, "use_bidirectional_attention", None):  # too small a difference for the check to see
            raise Unfit("its tokens attend both ways")
        self._rotary_by_kind = "layer_type" in inspect.signature(self._rotary.forward).parameters
        self.image_token = model.config.image_token_id if family.sees_images else None
        self.fused = FusedProjections(self.dtype, self.layers, model.get_output_embeddings())
        self._can_be_fused = set(self.kinds) == {FULL} and can_be_fused(self.layers)
        self._parts = list(self.layers.modules())

    @property
    def is_fused(self) -> bool:
        """A caller's hooks expect the stock calls."""
        return self._can_be_fused and not any(part._forward_hooks or part._forward_pre_hooks for part in self._parts)

    def prepare(self, picture: Picture) -> Tensor:
        return self.encoder(picture).look

    def tree_inputs(self, prompts: Iterable[Prompt]) -> TreeInputs:
        tree = PrefixTree(prompts, self.image_token)
        positions = self._positions(tree)
        is_image, ends, depths = (part.to(self.device) for part in (tree.is_image, tree.subtree_ends, tree.depths))
        at = torch.arange(tree.width, device=self.device)
        visible = (at[None, :] <= at[:, None]) & (at[:, None] < ends[:, None, :])
        both_ways = self.family.images_attend_both_ways and bool(tree.is_image.any())
        if both_ways:
            block = (~is_image).cumsum(1)
            visible |= (block[:, :, None] == block[:, None, :]) & is_image[:, :, None] & is_image[:, None, :]
        # Without forks the tree is plainly causal, and no mask lets SDPA choose its fastest kernel.
        plain = (
            len(tree.segments) == len(tree.leaders) and not both_ways and self.config._attn_implementation != "eager"
        )
        masks = {FULL: None if plain else self._additive(visible)}
        if SLIDING in self.kinds:
            masks[SLIDING] = self._additive(visible & (depths[:, :, None] - depths[:, None, :] < self._window))
        encodings = [self.encoder(image) for leader in tree.leaders for image in leader.images]
        deepstack = [torch.cat(level) for level in zip(*(encoding.deepstack for encoding in encodings), strict=True)]
        attention = LayerInputs(masks, self.rotations(positions.to(self.device)), self.is_fused)
        recurrence = Recurrence(tree, self.device) if LINEAR in self.kinds else None
        return TreeInputs(tree, attention, positions, is_image, deepstack, recurrence)

    def _positions(self, tree: PrefixTree) -> Tensor:
        if not self.family.grid_positions:
            return tree.depths[None]
        positions = tree.depths.repeat(3, 1, 1)
        for lane, leader in enumerate(tree.leaders):
            if end := image_end(leader, self.image_token):
                head, offset = self.model.model.get_rope_index(
                    input_ids=tree.ids[lane : lane + 1, :end],
                    mm_token_type_ids=tree.is_image[lane : lane + 1, :end].int(),
                    image_grid_thw=torch.cat([self.encoder(image).grid for image in leader.images]),  # type: ignore[misc]
                )
                positions[:, lane, :end] = head[:, 0]
                positions[:, lane, end:] += int(offset)
        return positions

    def rotations(self, positions: Tensor) -> dict[str, Any]:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        positions = positions.expand(3, -1, -1) if self.family.grid_positions else positions[0]
        if self._rotary_by_kind:
            return {kind: self._rotary(like, positions, kind) for kind in set(self.kinds)}
        return dict.fromkeys(self.kinds, self._rotary(like, positions))

    def _additive(self, visible: Tensor) -> Tensor:
        return additive(visible, self.dtype)[:, None]

    def embed(self, inputs: TreeInputs) -> Tensor:
        hidden = self.embed_tokens(inputs.tree.ids.to(self.device).masked_fill(inputs.is_image, 0))
        features = [self.encoder(image).features for leader in inputs.tree.leaders for image in leader.images]
        if not features:
            return hidden
        return hidden.masked_scatter(inputs.is_image[..., None], torch.cat(features).to(self.dtype))

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self._text.embed_tokens(ids)

    def step_attention(self, positions: Tensor, padding: Tensor | None, length: int, count: int = 1) -> LayerInputs:
        """For `count` new tokens a row. `length` counts them too; `padding` is each row's unused slots on the left."""
        at = torch.arange(length, device=self.device)
        behind = at[None, -count:, None] - at
        visible = (behind >= 0) & (at >= (0 if padding is None else padding[:, None, None]))
        masks = {FULL: None if padding is None and count == 1 else self._additive(visible)}
        if SLIDING in self.kinds:
            masks[SLIDING] = self._additive(visible & (behind < self._window))
        return LayerInputs(masks, self.rotations(positions[None, :, None] + at[:count]), self.is_fused)

    def call_layer(self, index: int, hidden: Tensor, attention: LayerInputs, cache: LayerCache | None) -> Tensor:
        if attention.is_fused and isinstance(cache, KVCache):
            attend = partial(self._attend, self.layers[index].self_attn, len(hidden), attention.masks[FULL], cache)
            layer = FusedLayer(self.layers[index], self.fused)
            return layer(hidden.flatten(0, 1), attention.signed_rotation, attend).view_as(hidden)
        kind = self.kinds[index]
        return self.layers[index](
            hidden,
            attention_mask=attention.masks.get(kind),
            position_embeddings=attention.rotations[kind],
            cache=cache,
        )

    def _attend(self, module: Any, lanes: int, mask: Tensor | None, cache: KVCache, *heads: Any) -> Tensor:
        queries, keys, values = (part.unflatten(0, (lanes, -1)).transpose(1, 2) for part in heads[:3])
        attention = transformers.AttentionInterface()[self.config._attn_implementation]
        mixed, _ = attention(module, queries, *cache.update(keys, values), mask, scaling=heads[3])
        return mixed.view(len(heads[0]), -1)

    def run_layer(
        self, index: int, hidden: Tensor, inputs: TreeInputs, first_pass: bool = True
    ) -> tuple[Tensor, TreeCache]:
        """One layer over a whole tree, from an empty cache."""
        cache: TreeCache
        if inputs.recurrence and self.kinds[index] == LINEAR:
            hidden, cache = inputs.recurrence.run(partial(self.call_layer, index, attention=inputs.attention), hidden)
        else:
            cache = KVCache()
            hidden = self.call_layer(index, hidden, inputs.attention, cache)
        if first_pass and index < len(inputs.deepstack):
            added = inputs.deepstack[index].to(self.dtype)
            hidden = hidden + torch.zeros_like(hidden).masked_scatter(inputs.is_image[..., None], added)
        return hidden, cache

    def logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        return self.narrow_logits(hidden, head).float()

    def narrow_logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        """In the precision that they come in."""
        logits = (head or self.model.get_output_embeddings())(self._norm(hidden))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits.float() / cap) if cap else logits
