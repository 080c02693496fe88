"""Refuses a model whose own forward does something between its layers that `Decoder` does not."""

import math

import torch
from torch import Tensor

from ttrl.errors import NotFinite
from ttrl.models.decoder import Decoder
from ttrl.models.families import unknown_layout
from ttrl.models.memory import KeyValues, Memory
from ttrl.models.prompts import Chat, Prompt, Prompter, plain_picture

_NEXT_TOKEN = 70
_LEAST_TOLERANCE = 0.02


@torch.no_grad()
def check_against_stock(decoder: Decoder, prompter: Prompter) -> None:
    """On a prompt with an image, and on one decoding step after it."""
    model, side = decoder.model, min(112, math.isqrt(prompter.max_pixels))
    chat = Chat(("What is this?",), (plain_picture("olive", side, side // 2 + 1),) * prompter.family.sees_images)
    inputs = prompter.stock_inputs(chat, _NEXT_TOKEN).to(decoder.device, dtype=decoder.dtype)
    expected = model(**inputs, use_cache=False).logits[0, -2:].float()
    if not expected.isfinite().all():
        raise NotFinite("The model gives logits that are not finite. Its weights may be damaged; or try --dtype.")
    try:
        logits = _prompt_and_step(decoder, prompter.prompt(chat))
    except (AttributeError, TypeError, IndexError) as failure:
        raise unknown_layout(model.config, str(failure)) from failure
    # A masked and an unmasked call may take different kernels, whose rounding adds up over the layers.
    rounding = 3 * torch.finfo(decoder.dtype).eps * math.sqrt(len(decoder.layers))
    if not ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < max(_LEAST_TOLERANCE, rounding):
        raise unknown_layout(model.config, "calling its layers in order does not give its logits")


def _prompt_and_step(decoder: Decoder, prompt: Prompt) -> Tensor:
    frame = decoder.frame([prompt])
    attention = decoder.step_attention(frame.positions[0, :, -1].to(decoder.device) + 1, None, len(prompt.ids) + 1)
    hidden, step = decoder.embed(frame), decoder.embed_tokens(torch.tensor([[_NEXT_TOKEN]], device=decoder.device))
    for index in range(len(decoder.layers)):
        hidden, kept = decoder.run_layer(index, hidden, frame)
        if isinstance(kept, KeyValues) and not kept.length:
            raise AttributeError(f"layer {index + 1} keeps no keys of its own")
        memory: Memory = kept if isinstance(kept, KeyValues) else kept[frame.pack.runs[0]]
        step = decoder.call_layer(index, step, attention, memory)
    return decoder.logits(torch.cat([hidden[0, -1:], step[0]]))
