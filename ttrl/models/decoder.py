"""Calls the stock decoder layers one at a time, which is what layer reuse and prefix sharing both need."""

import contextlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ttrl.models.encoder import ImageEncoder
from ttrl.models.families import Family, unknown_layout
from ttrl.models.memory import KeyValues, Memory, PackMemory, Recurrence, join
from ttrl.models.pack import Pack, Run, image_end
from ttrl.models.packed import PackedWeights, Product
from ttrl.models.prompts import Prompt
from ttrl.models.shared import additive

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Attention:
    """The inputs of a layer other than its hidden states, by layer kind."""

    masks: dict[str, Tensor | None]
    rotations: dict[str, Any]


@dataclass(frozen=True)
class Frame:
    """A pack, with all that the layers need to run over it."""

    pack: Pack
    attention: Attention
    positions: Tensor  # [axes, lanes, tokens], on the CPU
    is_image: Tensor
    deepstack: list[Tensor]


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
        self.packed = PackedWeights(self.dtype, self.layers, model.get_output_embeddings())

    def frame(self, prompts: Iterable[Prompt]) -> Frame:
        pack = Pack(prompts, self.image_token)
        positions = self._positions(pack)
        is_image, ends, depths = (part.to(self.device) for part in (pack.is_image, pack.subtree_ends, pack.depths))
        at = torch.arange(pack.width, device=self.device)
        visible = (at[None, :] <= at[:, None]) & (at[:, None] < ends[:, None, :])
        both_ways = self.family.images_attend_both_ways and bool(pack.is_image.any())
        if both_ways:
            block = (~is_image).cumsum(1)
            visible |= (block[:, :, None] == block[:, None, :]) & is_image[:, :, None] & is_image[:, None, :]
        # Without forks the pack is plainly causal, and no mask lets SDPA choose its fastest kernel.
        plain = len(pack.runs) == len(pack.leaders) and not both_ways and self.config._attn_implementation == "sdpa"
        masks = {FULL: None if plain else self._additive(visible)}
        if SLIDING in self.kinds:
            masks[SLIDING] = self._additive(visible & (depths[:, :, None] - depths[:, None, :] < self._window))
        encodings = [self.encoder(image) for leader in pack.leaders for image in leader.images]
        deepstack = [torch.cat(level) for level in zip(*(encoding.deepstack for encoding in encodings), strict=True)]
        return Frame(pack, Attention(masks, self.rotations(positions.to(self.device))), positions, is_image, deepstack)

    def _positions(self, pack: Pack) -> Tensor:
        if not self.family.grid_positions:
            return pack.depths[None]
        positions = pack.depths.repeat(3, 1, 1)
        for lane, leader in enumerate(pack.leaders):
            if end := image_end(leader, self.image_token):
                head, offset = self.model.model.get_rope_index(
                    input_ids=pack.ids[lane : lane + 1, :end],
                    mm_token_type_ids=pack.is_image[lane : lane + 1, :end].int(),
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

    def embed(self, frame: Frame) -> Tensor:
        hidden = self.embed_tokens(frame.pack.ids.to(self.device).masked_fill(frame.is_image, 0))
        features = [self.encoder(image).features for leader in frame.pack.leaders for image in leader.images]
        if not features:
            return hidden
        return hidden.masked_scatter(frame.is_image[..., None], torch.cat(features).to(self.dtype))

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self._text.embed_tokens(ids)

    def step_attention(self, positions: Tensor, padding: Tensor | None, length: int, count: int = 1) -> Attention:
        """For `count` new tokens a row. `length` counts them too; `padding` is each row's unused slots on the left."""
        at = torch.arange(length, device=self.device)
        behind = at[None, -count:, None] - at
        visible = (behind >= 0) & (at >= (0 if padding is None else padding[:, None, None]))
        masks = {FULL: None if padding is None and count == 1 else self._additive(visible)}
        if SLIDING in self.kinds:
            masks[SLIDING] = self._additive(visible & (behind < self._window))
        return Attention(masks, self.rotations(positions[None, :, None] + at[:count]))

    def call_layer(self, index: int, hidden: Tensor, attention: Attention, memory: Memory | None) -> Tensor:
        kind = self.kinds[index]
        return self.layers[index](
            hidden,
            attention_mask=attention.masks.get(kind),
            position_embeddings=attention.rotations[kind],
            cache=memory,
        )

    def run_layer(self, index: int, hidden: Tensor, frame: Frame, first_pass: bool = True) -> tuple[Tensor, PackMemory]:
        """One layer over a whole pack, from an empty memory."""
        memory: PackMemory
        if self.kinds[index] == LINEAR:
            with self.differentiable(index):
                hidden, memory = self._run_recurrent(index, hidden, frame)
        else:
            memory = KeyValues()
            hidden = self.call_layer(index, hidden, frame.attention, memory)
        if first_pass and index < len(frame.deepstack):
            added = frame.deepstack[index].to(self.dtype)
            hidden = hidden + torch.zeros_like(hidden).masked_scatter(frame.is_image[..., None], added)
        return hidden, memory

    def differentiable(self, index: int) -> contextlib.AbstractContextManager[Any]:
        """A run of one token takes the layer's decoding kernel, and flash-linear-attention's has no backward."""
        if self.kinds[index] != LINEAR or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        source = sys.modules[type(self.layers[index]).__module__]
        return mock.patch.object(source, "torch_recurrent_gated_delta_rule", source.torch_chunk_gated_delta_rule)

    def _run_recurrent(self, index: int, hidden: Tensor, frame: Frame) -> tuple[Tensor, dict[Run, Recurrence]]:
        # No mask can hide one branch from a recurrence, so each run starts from the state that its parent left.
        batches = defaultdict(list)
        for run in frame.pack.runs:
            batches[run.level, run.length].append(run)
        flat = hidden.flatten(0, 1)
        states: dict[Run, Recurrence] = {}
        slots, outputs = [], []
        for (level, _), runs in sorted(batches.items()):
            parents = [Recurrence(*states[run.parent].tensors) for run in runs if run.parent]
            memory = join(parents) if level else Recurrence()
            batch = torch.stack([frame.pack.run_slots(run) for run in runs]).to(self.device)
            outputs.append(self.call_layer(index, flat[batch], frame.attention, memory).flatten(0, 1))
            slots.append(batch.flatten())
            for row, run in enumerate(runs):
                states[run] = Recurrence(*(tensor[row : row + 1] for tensor in memory.tensors))
        return flat.index_copy(0, torch.cat(slots), torch.cat(outputs)).view_as(hidden), states

    def logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        return self.narrow_logits(hidden, head).float()

    def narrow_logits(self, hidden: Tensor, head: Product | None = None) -> Tensor:
        """In the precision that they come in."""
        logits = (head or self.model.get_output_embeddings())(self._norm(hidden))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits.float() / cap) if cap else logits
