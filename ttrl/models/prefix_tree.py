"""Prompts laid out as prefix trees, so that a shared token is computed once.

Each tree fills one row of a batch (a lane), in depth-first order. A token then sees an earlier token exactly when it
lies inside that token's subtree.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor

from ttrl.models.prompts import Prompt
from ttrl.models.reply_tree import ReplyTree

_WIDTH_STEP = 16  # a CPU compiles its kernels anew for each shape, so few widths are faster than exact ones


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens between two forks of a tree."""

    lane: int
    start: int
    length: int
    parent: "Segment | None"
    level: int
    replies: ReplyTree | None = None  # if it is those, with all their forks


@dataclass
class _Lane:
    prompts: list[Prompt]
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    subtree_ends: list[int] = field(default_factory=list)


def lane_key(prompt: Prompt, image_token: int | None) -> Hashable:
    """Prompts share a lane only if they agree up to their last image token, and on the images themselves."""
    head = prompt.ids[: image_end(prompt, image_token)]
    return prompt.group, head, tuple(image.digest for image in prompt.images)


def image_end(prompt: Prompt, image_token: int | None) -> int:
    return len(prompt.ids) - prompt.ids[::-1].index(image_token) if prompt.images else 0


class PrefixTree:
    def __init__(self, prompts: Iterable[Prompt], image_token: int | None) -> None:
        grouped = defaultdict(list)
        for prompt in dict.fromkeys(prompts):
            grouped[lane_key(prompt, image_token)].append(prompt)
        lanes = [_Lane(members) for members in grouped.values()]
        self.segments: list[Segment] = []
        self.segments_of: dict[Prompt, list[Segment]] = {prompt: [] for lane in lanes for prompt in lane.prompts}
        for number, lane in enumerate(lanes):
            self._grow(number, lane, lane.prompts, 0, None)

        self.width = -(-max(len(lane.ids) for lane in lanes) // _WIDTH_STEP) * _WIDTH_STEP
        self.leaders = [lane.prompts[0] for lane in lanes]
        spare = [range(len(lane.ids), self.width) for lane in lanes]
        padded = list(zip(lanes, spare, strict=True))
        self.ids = torch.from_numpy(numpy.array([lane.ids + [0] * len(pads) for lane, pads in padded]))
        self.depths = torch.from_numpy(numpy.array([lane.depths + [0] * len(pads) for lane, pads in padded]))
        # Padding sees itself: a row of attention with nothing to see would be NaN.
        self.subtree_ends = torch.from_numpy(
            numpy.array([lane.subtree_ends + [at + 1 for at in pads] for lane, pads in padded])
        )
        self.is_image = torch.zeros_like(self.ids, dtype=torch.bool)
        for number, leader in enumerate(self.leaders):
            end = image_end(leader, image_token)
            self.is_image[number, :end] = self.ids[number, :end] == (image_token or 0)

    def _grow(self, number: int, lane: _Lane, prompts: list[Prompt], depth: int, parent: Segment | None) -> None:
        forks = defaultdict(list)
        for prompt in prompts:
            if len(prompt.ids) > depth:
                forks[prompt.ids[depth]].append(prompt)
            elif (replies := prompt.replies) and replies.ids:
                self.segments.append(Segment(number, start := len(lane.ids), len(replies.ids), parent, 0, replies))
                self.segments_of[prompt].append(self.segments[-1])
                lane.ids += replies.ids
                lane.depths += [depth + own for own in replies.depths]
                lane.subtree_ends += [start + end for end in replies.subtree_ends]
        for members in forks.values():
            shared = os.path.commonprefix([prompt.ids[depth:] for prompt in members])
            segment = Segment(number, len(lane.ids), len(shared), parent, parent.level + 1 if parent else 0)
            self.segments.append(segment)
            for prompt in members:
                self.segments_of[prompt].append(segment)
            lane.ids += shared
            lane.depths += range(depth, depth + segment.length)
            lane.subtree_ends += [0] * segment.length
            self._grow(number, lane, members, depth + segment.length, segment)
            lane.subtree_ends[segment.start : segment.start + segment.length] = [len(lane.ids)] * segment.length

    def renamed(self, names: Mapping[Prompt, Prompt]) -> "PrefixTree":
        """The same layout, in which each key of `names` finds the tokens of its value."""
        view = copy.copy(self)
        view.segments_of = {name: self.segments_of[prompt] for name, prompt in names.items()}
        return view

    def is_reply(self) -> Tensor:
        mask = torch.zeros(self.ids.numel(), dtype=torch.bool)
        mask[[slot for segment in self.segments if segment.replies for slot in self.span(segment)]] = True
        return mask.view_as(self.ids)

    def span(self, segment: Segment) -> range:
        start = segment.lane * self.width + segment.start
        return range(start, start + segment.length)

    def slots(self, prompt: Prompt) -> list[int]:
        """Where each token of `prompt`, and then of its replies, lies in the flattened batch."""
        return [slot for segment in self.segments_of[prompt] for slot in self.span(segment)]

    def last_slots(self, prompts: Iterable[Prompt]) -> Tensor:
        return torch.tensor([self.span(self.segments_of[prompt][-1])[-1] for prompt in prompts])
