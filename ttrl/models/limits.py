"""How much work goes to a device at once."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Limits:
    questions: int  # between two saves
    images: int  # in a call of the vision tower
    rows: int  # that are decoded together
    prefill_tokens: int
    steps_between_checks: int  # asking which rows have ended makes the host wait for the device


# One image a call: its features then never depend on what shared its batch, so a resumed run sees the same.
CPU = Limits(questions=8, images=1, rows=128, prefill_tokens=1024, steps_between_checks=1)
GPU = Limits(questions=64, images=8, rows=512, prefill_tokens=16_384, steps_between_checks=8)


def limits_of(device: torch.device) -> Limits:
    return CPU if device.type == "cpu" else GPU
