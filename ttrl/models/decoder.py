"""Calls the stock decoder layers one at a time, which is what layer reuse and prefix sharing both need."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.encoder import ImageEncoder
from ttrl.models.families import Family, unknown_layout
from ttrl.models.kernels import FusedProjections, Product
from ttrl.models.kv_cache import KVCache, LayerCache, RecurrentState, TreeCache, additive, join
from ttrl.models.prefix_tree import PrefixTree, Segment, image_end
from ttrl.models.prompts import Prompt

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATION_BYTES_PER_UNIT = 200  # for one hidden unit of one token in one layer, with LoRA and its dropout
_MOST_CPU_ACTIVATIONS = 6 << 30  # a container may have far less memory than its host shows


@dataclass(frozen=True)
class LayerInputs:
    """The inputs of a layer other than its hidden states, by layer kind."""

    masks: dict[str, Tensor | None]
    rotations: dict[str, Any]


@dataclass(frozen=True)
class TreeInputs:
    """A tree, with all that the layers need to run over it."""

    tree: PrefixTree
    attention: LayerInputs
    positions: Tensor  # [axes, lanes, tokens], on the CPU
    is_image: Tensor
    deepstack: list[Tensor]


def run_layers(call: Callable[[int, Any], Any], layers: Iterable[int], state: Any, checkpointing: bool = False) -> Any:
    """The one pass through the layers. It checkpoints around `call`: a layer's own would drop its cache."""
    for index in layers:
        state = checkpoint(call, index, state, use_reentrant=False) if checkpointing else call(index, state)
    return state


class Decoder:
    def __init__(self, model: Any, family: Family, encoder: ImageEncoder) -> None:
        self.model, self.family, self.encoder = model, family, encoder
        self.config = model.config.get_text_config()
        try:
            self._text = model.get_submodule(family.decoder)
            self.layers, self._norm, self._rotary = self._text.layers, self._text.norm, self._text.rotary_emb
        except AttributeError as error:
            raise unknown_layout(model.config, str(error)) from None
        self._window: int = getattr(self.config, "sliding_window", None) or 0
        self.kinds = getattr(self.config, "layer_types", None) or [SLIDING if self._window else FULL] * len(self.layers)
        if unknown := set(self.kinds) - {FULL, SLIDING, LINEAR}:
            raise unknown_layout(model.config, f"it has {unknown.pop()} layers")
        self._rotary_by_kind = "layer_type" in inspect.signature(self._rotary.forward).parameters
        self.image_token = model.config.image_token_id if family.sees_images else None
        self.device, self.dtype = model.device, self._text.embed_tokens.weight.dtype
        self.fused = FusedProjections(self.dtype, self.layers, model.get_output_embeddings())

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
        return TreeInputs(
            tree, LayerInputs(masks, self.rotations(positions.to(self.device))), positions, is_image, deepstack
        )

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
        return LayerInputs(masks, self.rotations(positions[None, :, None] + at[:count]))

    def call_layer(self, index: int, hidden: Tensor, attention: LayerInputs, cache: LayerCache | None) -> Tensor:
        kind = self.kinds[index]
        return self.layers[index](
            hidden,
            attention_mask=attention.masks.get(kind),
            position_embeddings=attention.rotations[kind],
            cache=cache,
        )

    def run_layer(
        self, index: int, hidden: Tensor, inputs: TreeInputs, first_pass: bool = True
    ) -> tuple[Tensor, TreeCache]:
        """One layer over a whole tree, from an empty cache."""
        cache: TreeCache
        if self.kinds[index] == LINEAR:
            hidden, cache = self._run_recurrent(index, hidden, inputs)
        else:
            cache = KVCache()
            hidden = self.call_layer(index, hidden, inputs.attention, cache)
        if first_pass and index < len(inputs.deepstack):
            added = inputs.deepstack[index].to(self.dtype)
            hidden = hidden + torch.zeros_like(hidden).masked_scatter(inputs.is_image[..., None], added)
        return hidden, cache

    def _run_recurrent(self, index: int, hidden: Tensor, inputs: TreeInputs) -> tuple[Tensor, TreeCache]:
        """No mask can hide one branch from a recurrence, so each segment starts from the state that its parent left.

        A lone token would take the layer's decoding kernel, and flash-linear-attention's has no backward. In training
        it is therefore read twice, and its children start from before it.
        """
        starts: dict[Segment | None, tuple[Segment | None, Tensor]] = {None: (None, torch.arange(0))}
        batches = defaultdict(list)
        for segment in inputs.tree.segments:
            parent, carried = starts[segment.parent]
            slots = torch.cat([carried, inputs.tree.segment_slots(segment)])
            is_lone = len(slots) == 1 and torch.is_grad_enabled()
            starts[segment] = (parent, slots) if is_lone else (segment, slots[:0])
            batches[segment.level, len(slots), segment.length, bool(parent)].append((segment, parent, slots))
        flat = hidden.flatten(0, 1)
        states: dict[Segment, RecurrentState] = {}
        places, outputs = [], []
        for (_, width, length, has_parents), members in sorted(batches.items()):
            parents = [RecurrentState(*states[parent].tensors) for _, parent, _ in members if parent]
            cache = join(parents) if has_parents else RecurrentState()
            batch = torch.stack([slots for _, _, slots in members]).to(self.device)
            read = batch.repeat(1, 2) if width == 1 and torch.is_grad_enabled() else batch
            outputs.append(self.call_layer(index, flat[read], inputs.attention, cache)[:, width - length : width])
            places.append(batch[:, -length:].flatten())
            for row, (segment, _, _) in enumerate(members):
                states[segment] = RecurrentState(*(tensor[row : row + 1] for tensor in cache.tensors))
        mixed = torch.cat([output.flatten(0, 1) for output in outputs])
        return flat.index_copy(0, torch.cat(places), mixed).view_as(hidden), states

    def needs_checkpointing(self, tokens: int) -> bool:
        """Whether keeping the activations of so many tokens for a backward pass would take much memory."""
        if self.device.type == "cuda":
            budget = torch.cuda.get_device_properties(self.device).total_memory // 6
        else:
            budget = min(psutil.virtual_memory().available // 3, _MOST_CPU_ACTIVATIONS)
        return tokens * len(self.layers) * self.config.hidden_size * _ACTIVATION_BYTES_PER_UNIT > budget

    def logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        return self.narrow_logits(hidden, head).float()

    def narrow_logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        """In the precision that they come in."""
        logits = (head or self.model.get_output_embeddings())(self._norm(hidden))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits.float() / cap) if cap else logits
