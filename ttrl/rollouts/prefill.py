"""Runs a batch of prompts along their layer paths.

Paths share every layer up to the end of their window, and more repeats continue from fewer.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from ttrl.models.decoder import Decoder, Frame
from ttrl.models.memory import PackMemory
from ttrl.models.pack import Pack
from ttrl.models.prompts import Prompt
from ttrl.rollouts.paths import LayerPath

_SMALL_BATCH_TOKENS = 2048  # a larger batch already keeps the device busy, one path at a time


@dataclass(frozen=True)
class Stream:
    """Some prompts part of the way through the decoder."""

    frame: Frame
    hidden: Tensor
    depth: int = 0
    memories: tuple[tuple[Pack, PackMemory], ...] = ()  # one for each layer call that decoding will make

    def last_tokens(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor]:
        """The hidden state at the end of each prompt, and the position that follows it."""
        slots = self.frame.pack.last_slots(prompts)
        positions = self.frame.positions[0].flatten()[slots] + 1
        return self.hidden.flatten(0, 1)[slots.to(self.hidden.device)], positions


def blend(state: Tensor, output: Tensor, strength: float) -> Tensor:
    return output if strength == 1 else torch.lerp(state, output, strength)


class Prefill:
    def __init__(self, decoder: Decoder, remember: bool) -> None:
        self._decoder = decoder
        self._remember = remember
        self._frames: dict[frozenset[Prompt], Frame] = {}

    def run(self, wanted: Mapping[LayerPath, Sequence[Prompt]]) -> dict[LayerPath, Stream]:
        depth = len(self._decoder.layers)
        forks: dict[LayerPath, dict[LayerPath, Sequence[Prompt]]] = defaultdict(dict)
        for path, prompts in wanted.items():
            fork = replace(path, repeats=1) if path.repeats > 1 else LayerPath(depth + 1, depth + 1)
            forks[fork][path] = prompts
        order = sorted(forks, key=lambda fork: fork.last)

        frame = self._frame(_union(wanted.values()))
        trunk = Stream(frame, self._decoder.embed(frame))
        streams = {}
        for number, fork in enumerate(order):
            still_needed = _union(prompts for later in order[number:] for prompts in forks[later].values())
            trunk = self._advance(self._narrow(trunk, still_needed), min(fork.last, depth))
            for path, stream in self._repeat(self._narrow(trunk, _union(forks[fork].values())), sorted(forks[fork])):
                streams[path] = self._narrow(stream, wanted[path])
        if sum(stream.frame.pack.ids.numel() for stream in streams.values()) > _SMALL_BATCH_TOKENS:
            return {path: self._advance(stream, depth) for path, stream in streams.items()}
        for start, end in pairwise(sorted({depth, *(stream.depth for stream in streams.values())})):
            streams |= self._advance_together({path: s for path, s in streams.items() if s.depth == start}, end)
        return streams

    def _repeat(self, stream: Stream, paths: Sequence[LayerPath]) -> Iterator[tuple[LayerPath, Stream]]:
        """The state after the window, for paths that differ only in their repeats."""
        first_pass = state = stream.hidden
        total, passes = first_pass.float(), 1
        memories = list(stream.memories)
        is_image = stream.frame.is_image[..., None]
        for path in paths:
            while passes < path.repeats:
                output = state
                for index in path.window:
                    output, memory = self._decoder.run_layer(index, output, stream.frame, first_pass=False)
                    if self._remember and path.repeats_while_decoding:
                        memories.append((stream.frame.pack, memory))
                state = blend(state, output, path.strength)
                if path.tokens != "all":
                    state = torch.where(~is_image if path.tokens == "language" else is_image, state, first_pass)
                total, passes = total + state, passes + 1
            result = state
            if path.tokens == "vision-mean":
                result = torch.where(is_image, (total / passes).to(state.dtype), first_pass)
            if path.reuse == "prompt" and path.repeats > 1 and any(p.replied for p in stream.frame.pack.runs_of):
                # A reply that is ranked is read as it would be decoded: with no extra pass.
                result = torch.where(stream.frame.pack.is_reply().to(result.device)[..., None], first_pass, result)
            yield path, replace(stream, hidden=result, memories=tuple(memories))

    def _advance(self, stream: Stream, depth: int) -> Stream:
        hidden, memories = stream.hidden, list(stream.memories)
        for index in range(stream.depth, depth):
            hidden, memory = self._decoder.run_layer(index, hidden, stream.frame)
            if self._remember:
                memories.append((stream.frame.pack, memory))
        return Stream(stream.frame, hidden, depth, tuple(memories))

    def _advance_together(self, streams: Mapping[LayerPath, Stream], depth: int) -> dict[LayerPath, Stream]:
        """Paths that have left their windows run the same layers, so they can share each call as lanes of one pack."""
        if len(streams) == 1:
            return {path: self._advance(stream, depth) for path, stream in streams.items()}
        copies = {
            path: {prompt: replace(prompt, group=f"{prompt.group} {path!r}") for prompt in stream.frame.pack.runs_of}
            for path, stream in streams.items()
        }
        frame = self._decoder.frame(copy for of_path in copies.values() for copy in of_path.values())
        packs = {path: frame.pack.renamed(copies[path]) for path in streams}
        source, offset = torch.zeros(frame.pack.ids.numel(), dtype=torch.long), 0
        for path, stream in streams.items():
            for prompt in copies[path]:
                source[packs[path].slots(prompt)] = offset + stream.frame.pack.slots(prompt)
            offset += stream.frame.pack.ids.numel()
        states = torch.cat([stream.hidden.flatten(0, 1) for stream in streams.values()])
        start = next(iter(streams.values())).depth
        joint = self._advance(Stream(frame, states[source.view_as(frame.pack.ids).to(states.device)], start), depth)
        return {
            path: replace(
                joint,
                frame=replace(frame, pack=packs[path]),
                memories=(*stream.memories, *((packs[path], memory) for _, memory in joint.memories)),
            )
            for path, stream in streams.items()
        }

    def _narrow(self, stream: Stream, prompts: Sequence[Prompt]) -> Stream:
        """Drop the tokens that `prompts` do not need."""
        frame = self._frame(prompts)
        if frame is stream.frame:
            return stream
        source = torch.zeros(frame.pack.ids.numel(), dtype=torch.long)
        for prompt in frame.pack.runs_of:
            source[frame.pack.slots(prompt)] = stream.frame.pack.slots(prompt)
        hidden = stream.hidden.flatten(0, 1)[source.view_as(frame.pack.ids).to(self._decoder.device)]
        return replace(stream, frame=frame, hidden=hidden)

    def _frame(self, prompts: Sequence[Prompt]) -> Frame:
        key = frozenset(prompts)
        if key not in self._frames:
            self._frames[key] = self._decoder.frame(prompts)
        return self._frames[key]


def _union(groups: Iterable[Sequence[Prompt]]) -> list[Prompt]:
    return list(dict.fromkeys(prompt for group in groups for prompt in group))
