"""For a model that the fast engine cannot run: its own forward, with nothing shared but a pool's prompt."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttrl.models.decoder import AnyDecoder
from ttrl.models.encoder import ImageEncoder
from ttrl.models.layer_reuse import reusing
from ttrl.models.paths import LayerPath
from ttrl.models.prompts import Chat, Prompt, Prompter
from ttrl.models.reply_tree import Replies, reply_tree


class OwnForward(AnyDecoder):
    def __init__(self, model: Any, prompter: Prompter, encoder: ImageEncoder) -> None:
        super().__init__(model, encoder)
        self._prompter = prompter

    def inputs(self, chat: Chat, *more_ids: int) -> Any:
        return self._prompter.stock_inputs(chat, *more_ids).to(self.device, dtype=self.dtype)

    def predictors(
        self, asked: Sequence[tuple[Prompt, Replies]], path: LayerPath, room: float
    ) -> tuple[Tensor, Tensor]:
        """The logits that predict the replies' tokens, and which row predicts each. It makes a pass for each leaf."""
        logits: list[Tensor] = []
        rows: list[int] = []
        for prompt, replies in asked:
            tree, first = reply_tree(replies), len(logits)
            by_slot: dict[int, Tensor] = {}
            for leaf in tree.leaves or [[]]:
                given = prompt, [tree.ids[slot] for slot in leaf], path
                values = (
                    self._logits(*given) if room == math.inf else checkpoint(self._logits, *given, use_reentrant=False)
                )
                by_slot |= zip((-1, *leaf), values, strict=True)
            logits += (by_slot[slot] for slot in range(-1, len(tree.ids)))
            rows += (tree.predictors + first).tolist()
        return torch.stack(logits), torch.tensor(rows)

    def _logits(self, prompt: Prompt, stem: Sequence[int], path: LayerPath) -> Tensor:
        if prompt.chat.turns:
            inputs = self.inputs(prompt.chat, *stem)
        else:  # it stands in for one whose picture is lost
            inputs = {"input_ids": torch.tensor([[*prompt.ids, *stem]], device=self.device)}
        with reusing(self.model, path, len(prompt.ids)):
            return self.model(**inputs, use_cache=False).logits[0, len(prompt.ids) - 1 :].clone()


class OwnBatch:
    """As `DecodeBatch`, for `count` replies to one chat."""

    def __init__(self, decoder: OwnForward, chat: Chat, count: int) -> None:
        if hasattr(decoder.model.base_model, "rope_deltas"):  # a prompt with no image would get the last image's
            decoder.model.base_model.rope_deltas = None
        self._model, output = decoder.model, decoder.model(**decoder.inputs(chat), use_cache=True)
        self.logits, self._cache = output.logits[:, -1].float().expand(count, -1), output.cache
        self.rows = torch.arange(count, device=decoder.device)
        self._cache.reorder_cache(self.rows * 0)

    def keep(self, kept: Tensor) -> None:
        self.rows = self.rows[kept]
        self._cache.reorder_cache(kept)

    def feed(self, tokens: Tensor) -> None:
        self.logits = self._model(input_ids=tokens[:, None], cache=self._cache, use_cache=True).logits[:, -1].float()
