"""Runs a batch of prompts along their layer paths.

Paths share every layer up to the end of their window, and more repeats continue from fewer.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy
import torch
from torch import Tensor

from ttrl.models.decoder import Decoder, TreeInputs, run_layers
from ttrl.models.kv_cache import TreeCache
from ttrl.models.layer_reuse import window_passes
from ttrl.models.paths import LayerPath
from ttrl.models.prefix_tree import PrefixTree
from ttrl.models.prompts import Prompt

_SMALL_BATCH_TOKENS = 2048  # a larger batch already keeps the device busy, one path at a time


@dataclass(frozen=True)
class Prefilled:
    """Some prompts part of the way through the decoder."""

    inputs: TreeInputs
    hidden: Tensor
    depth: int = 0
    caches: tuple[tuple[PrefixTree, TreeCache], ...] = ()  # one for each layer call that decoding will make

    @property
    def tree(self) -> PrefixTree:
        return self.inputs.tree

    def last_tokens(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor]:
        """The hidden state at the end of each prompt, and the position that follows it."""
        slots = self.tree.last_slots(prompts)
        return self.hidden.flatten(0, 1)[slots.to(self.hidden.device)], self.inputs.positions[0].flatten()[slots] + 1


class Prefill:
    def __init__(self, decoder: Decoder, use_cache: bool = False, room: float = math.inf) -> None:
        self._decoder, self._use_cache, self._room = decoder, use_cache, room
        self._trees: dict[frozenset[Prompt], TreeInputs] = {}

    def run(self, wanted: Mapping[LayerPath, Sequence[Prompt]]) -> dict[LayerPath, Prefilled]:
        depth = len(self._decoder.layers)
        forks: dict[LayerPath, dict[LayerPath, Sequence[Prompt]]] = defaultdict(dict)
        for path, prompts in wanted.items():
            fork = replace(path, repeats=1) if path.repeats > 1 else LayerPath(depth + 1, depth + 1)
            forks[fork][path] = prompts
        order = sorted(forks, key=lambda fork: fork.last)

        inputs = self._inputs(_union(wanted.values()))
        trunk, states = Prefilled(inputs, self._decoder.embed(inputs)), {}
        for number, fork in enumerate(order):
            still_needed = _union(prompts for later in order[number:] for prompts in forks[later].values())
            trunk = self._advance(self._narrow(trunk, still_needed), min(fork.last, depth))
            for path, state in self._repeat(self._narrow(trunk, _union(forks[fork].values())), sorted(forks[fork])):
                states[path] = self._narrow(state, wanted[path])

        if sum(state.tree.ids.numel() for state in states.values()) > _SMALL_BATCH_TOKENS:
            return {path: self._advance(state, depth) for path, state in states.items()}
        for start, end in pairwise(sorted({depth, *(state.depth for state in states.values())})):
            states |= self._advance_together({path: s for path, s in states.items() if s.depth == start}, end)
        return states

    def _layers(
        self, inputs: TreeInputs, caches: list[Any] | None, layers: range, first: bool, hidden: Tensor
    ) -> Tensor:
        def call(index: int, hidden: Tensor) -> Tensor:
            hidden, cache = self._decoder.run_layer(index, hidden, inputs, first)
            if self._use_cache and caches is not None:
                caches.append((inputs.tree, cache))
            return hidden

        return run_layers(call, layers, hidden, self._room)

    def _advance(self, state: Prefilled, depth: int) -> Prefilled:
        caches = list(state.caches)
        hidden = self._layers(state.inputs, caches, range(state.depth, depth), True, state.hidden)
        return Prefilled(state.inputs, hidden, depth, tuple(caches))

    def _repeat(self, state: Prefilled, paths: Sequence[LayerPath]) -> Iterator[tuple[LayerPath, Prefilled]]:
        """The state after the window, for paths that differ only in their repeats."""
        longest, caches, is_reply = paths[-1], list(state.caches), None
        if longest.reuse == "prompt" and longest.repeats > 1:  # a reply is ranked as it would be decoded
            is_reply = state.tree.is_reply().to(state.hidden.device)[..., None]
        kept = caches if longest.repeats_while_decoding else None
        run_window = partial(self._layers, state.inputs, kept, longest.window, False)
        passes = window_passes(longest, state.hidden, run_window, state.inputs.is_image[..., None], is_reply)
        for repeats, hidden in enumerate(islice(passes, longest.repeats), start=1):
            yield from ((p, replace(state, hidden=hidden, caches=tuple(caches))) for p in paths if p.repeats == repeats)

    def _advance_together(self, states: Mapping[LayerPath, Prefilled], depth: int) -> dict[LayerPath, Prefilled]:
        """Paths that have left their windows run the same layers, so they can share each call as lanes of one tree."""
        if len(states) == 1:
            return {path: self._advance(state, depth) for path, state in states.items()}
        copies = {
            path: {prompt: replace(prompt, group=f"{prompt.group} {path!r}") for prompt in state.tree.segments_of}
            for path, state in states.items()
        }
        inputs = self._decoder.tree_inputs(copy for of_path in copies.values() for copy in of_path.values())
        trees = {path: inputs.tree.renamed(copies[path]) for path in states}
        hidden = _laid_out(inputs.tree, [(trees[path], state) for path, state in states.items()])
        joint = self._advance(Prefilled(inputs, hidden, next(iter(states.values())).depth), depth)
        return {
            path: replace(
                joint,
                inputs=replace(inputs, tree=trees[path]),
                caches=(*state.caches, *((trees[path], cache) for _, cache in joint.caches)),
            )
            for path, state in states.items()
        }

    def _narrow(self, state: Prefilled, prompts: Sequence[Prompt]) -> Prefilled:
        """Drop the tokens that `prompts` do not need."""
        if (inputs := self._inputs(prompts)) is state.inputs:
            return state
        return replace(state, inputs=inputs, hidden=_laid_out(inputs.tree, [(inputs.tree, state)]))

    def _inputs(self, prompts: Sequence[Prompt]) -> TreeInputs:
        if (key := frozenset(prompts)) not in self._trees:
            self._trees[key] = self._decoder.tree_inputs(prompts)
        return self._trees[key]


def _laid_out(tree: PrefixTree, sources: Sequence[tuple[PrefixTree, Prefilled]]) -> Tensor:
    """Hidden states for `tree`. Each source has a view of it, and the state that holds that view's prompts."""
    slots, offset = numpy.zeros(tree.ids.numel(), "int64"), 0
    for view, state in sources:
        for prompt in view.segments_of:
            slots[view.slots(prompt)] = numpy.add(state.tree.slots(prompt), offset)
        offset += state.tree.ids.numel()
    hidden = torch.cat([state.hidden.flatten(0, 1) for _, state in sources])
    return hidden[torch.from_numpy(slots).view_as(tree.ids).to(hidden.device)]


def _union(groups: Iterable[Sequence[Prompt]]) -> list[Prompt]:
    return list(dict.fromkeys(prompt for group in groups for prompt in group))
