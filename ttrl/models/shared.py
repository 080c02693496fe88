"""Keys and values for decoding, with a prompt's kept once for all the rows that continue it.

The rows of a lane (see `pack`) sit side by side, so one product takes all of them, and all the heads of a group, over
the lane's prompt tokens. Only what a row has written is its own.
"""

import torch
from torch import Tensor

BLOCK = 64  # a row's own tokens are read in whole blocks, so shapes hold still for that many steps


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


class Seating:
    """`lanes` has each row's lane, and `visible` the tokens of that lane which are its prompt."""

    def __init__(self, lanes: Tensor, visible: Tensor) -> None:
        self._visible = visible
        self.used, self._lanes, counts = lanes.unique(return_inverse=True, return_counts=True)
        self.lanes, self.seats = len(counts), int(counts.max())
        order, numbers = self._lanes.argsort(stable=True), torch.arange(len(lanes), device=lanes.device)
        seats = torch.empty_like(order).scatter_(0, order, numbers - (counts.cumsum(0) - counts)[self._lanes[order]])
        self.places = self._lanes * self.seats + seats
        self.rows = order.new_zeros(self.lanes * self.seats).scatter_(0, self.places, numbers)  # spare seats: row 0
        self.is_in_order = torch.equal(self.rows, numbers)
        self.mask = additive(visible[self.rows], torch.float32).view(self.lanes, 1, self.seats, 1, -1)

    def of(self, kept: Tensor) -> "Seating":
        return Seating(self._lanes[kept], self._visible[kept])

    def seat(self, by_row: Tensor) -> Tensor:
        """From [rows, heads, ...] to [lanes, heads, seats, ...]."""
        by_seat = by_row if self.is_in_order else by_row[self.rows]
        return by_seat.view(self.lanes, self.seats, *by_row.shape[1:]).transpose(1, 2)

    def unseat(self, seated: Tensor) -> Tensor:
        by_seat = seated.transpose(1, 2).flatten(0, 1)
        return by_seat if self.is_in_order else by_seat[self.places]


class SharedKeyValues:
    """One layer's. Keys are fp32: in bf16, a product would round the large scores that some models have."""

    def __init__(self, keys: Tensor, values: Tensor, seating: Seating, capacity: int) -> None:
        """`keys` and `values` are the prompts', [lanes, heads, tokens, size]."""
        self.seating, self._capacity, self._written = seating, -(-capacity // BLOCK) * BLOCK, 0
        self._prompts = [keys[seating.used].float().contiguous(), values[seating.used].contiguous()]
        self._own = self._allocate()

    def _allocate(self) -> list[Tensor]:
        return [p.new_empty(*p.shape[:2], self.seating.seats, self._capacity, p.shape[3]) for p in self._prompts]

    def keep(self, kept: Tensor, seating: Seating) -> None:
        """`seating` is that of the `kept` rows."""
        used = -(-self._written // BLOCK) * BLOCK
        written = [self.seating.unseat(own[:, :, :, :used])[kept] for own in self._own]
        if seating.lanes < self.seating.lanes:
            self._prompts = [prompts[seating.used] for prompts in self._prompts]
        self.seating = seating
        self._own = self._allocate()
        for own, rows in zip(self._own, written, strict=True):
            own[:, :, :, :used] = seating.seat(rows)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, own_mask: Tensor) -> Tensor:
        """For one new token a row. Each input is [rows, heads, size]; `own_mask` is from `mask_of_step`."""
        seating, at, used = self.seating, self._written, len(own_mask)
        self._written += 1
        for own, new in zip(self._own, (keys, values), strict=True):
            if not at % BLOCK:
                own[:, :, :, at:used] = 0
            own[:, :, :, at] = seating.seat(new)
        (prompt_keys, prompt_values), (own_keys, own_values) = self._prompts, self._own
        lanes, heads, width, size = prompt_keys.shape
        seated = seating.seat((queries.float() * scale).view(len(queries), heads, -1, size)).contiguous()
        early = (seated.view(lanes, heads, -1, size) @ prompt_keys.mT).view(*seated.shape[:-1], width)
        late = seated @ own_keys[:, :, :, :used].mT
        weights = torch.cat([early + seating.mask, late + own_mask], -1).softmax(-1).to(values.dtype)
        mixed = weights[..., width:] @ own_values[:, :, :, :used]
        mixed += (weights[..., :width].flatten(2, 3) @ prompt_values).view_as(mixed)
        return seating.unseat(mixed).flatten(1)


def mask_of_step(step: int, device: torch.device) -> Tensor:
    """Which of its own slots a row sees at `step`, counted from 0."""
    return additive(torch.arange((step // BLOCK + 1) * BLOCK, device=device) <= step, torch.float32)
