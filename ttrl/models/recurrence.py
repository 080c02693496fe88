"""A recurrent layer over a prefix tree. No mask can hide one branch from it, so each starts from its parent's state."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ttrl.models.kv_cache import RecurrentState, TreeStates, join
from ttrl.models.prefix_tree import PrefixTree, Segment

_ROOTS, _REPLIES = (0, 0), (1 << 30, 0)  # a call is known by its level and its width


class Recurrence:
    """The calls are planned once for all the layers.

    All the roots share a call, padded on the left with zeros, which leave an empty state empty. All the replies share
    another, padded on the right, since nothing follows them. A lone token is left to its children: it would take the
    layer's decoding kernel, and flash-linear-attention's has no backward.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        ends = {segments[-1] for segments in tree.segments_of.values()}
        starts: dict[Segment | None, tuple[Segment | None, list[int]]] = {None: (None, [])}
        calls = defaultdict[tuple[int, int], list[tuple[Segment, Segment | None, list[int]]]](list)
        for segment in tree.segments:
            (parent, carried), span = starts[segment.parent], tree.span(segment)
            if segment.replies:
                calls[_REPLIES] += [
                    (segment, parent, carried + [span[at] for at in leaf]) for leaf in segment.replies.leaves
                ]
            elif parent and len(span) == 1 and segment not in ends:
                starts[segment] = parent, [*carried, *span]
            else:
                starts[segment], slots = (segment, []), [*carried, *span]
                calls[(segment.level, len(slots)) if parent else _ROOTS].append((segment, parent, slots))

        zero, read = tree.ids.numel(), list[int]()
        self._rows: dict[Segment | None, int] = {}
        self._calls: list[tuple[tuple[int, int], Tensor, Tensor]] = []
        for call, members in sorted(calls.items()):
            width = max(2 * (call == _REPLIES), *(len(slots) for _, _, slots in members))
            pads = [([zero] * (width - len(slots)), slots) for _, _, slots in members]
            rows = [padding + slots if call == _ROOTS else slots + padding for padding, slots in pads]
            origins = [self._rows.get(parent, 0) for _, parent, _ in members]
            self._calls.append((call, torch.tensor(rows, device=device), torch.tensor(origins, device=device)))
            self._rows |= {segment: at for at, (segment, _, _) in enumerate(members, start=len(self._rows))}
            read += (slot for row in rows for slot in row)
        places = {slot: at for at, slot in enumerate(read)}
        self._places = torch.tensor([places.get(slot, 0) for slot in range(zero)], device=device)

    def run(self, layer: Callable[..., Tensor], hidden: Tensor) -> tuple[Tensor, TreeStates]:
        flat, outputs = torch.nn.functional.pad(hidden.flatten(0, 1), (0, 0, 0, 1)), []
        states = RecurrentState()
        for call, slots, origins in self._calls:
            cache = RecurrentState() if call == _ROOTS else RecurrentState(*(one[origins] for one in states.tensors))
            outputs.append(layer(flat[slots], cache=cache).flatten(0, 1))
            if call != _REPLIES:
                states = cache if call == _ROOTS else join([states, cache])
        return torch.cat(outputs)[self._places].view_as(hidden), TreeStates(states, self._rows)
