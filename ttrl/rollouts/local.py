"""The transformers engine."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from ttrl.errors import UserError
from ttrl.models.load import LoadedModel
from ttrl.models.prompts import Prompt
from ttrl.rollouts.decode import GPU_STEPS_BETWEEN_CHECKS, Batch, choose, decode
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.prefill import Prefill
from ttrl.rollouts.types import Reply, Request

_CPU_CACHE_BYTES = 1 << 30


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class TransformersEngine:
    def __init__(
        self, model: LoadedModel, weights: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> None:
        """`weights` is entered around each call, for an engine that samples with the adapter switched off."""
        self.model, self.prompter = model, model.prompter
        self._weights = weights
        decoder, config = model.decoder, model.decoder.config
        on_gpu = decoder.device.type == "cuda"
        self.check_every = GPU_STEPS_BETWEEN_CHECKS if on_gpu else 1
        self.max_rows = 512 if on_gpu else 128
        self.max_prefill_tokens = 16_384 if on_gpu else 1024
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        bytes_per_token = 2 * len(decoder.layers) * heads * head_size * decoder.dtype.itemsize
        budget = torch.cuda.get_device_properties(decoder.device).total_memory // 4 if on_gpu else _CPU_CACHE_BYTES
        self.max_cached_tokens = budget // bytes_per_token

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        prompts = [self.prompter.prompt(request.chat, request.question_id) for request in requests]
        replies: list[Reply] = []
        with self.model.sampling_mode(), self._weights():
            while (start := len(replies)) < len(requests):
                end = start + self._chunk_size(requests[start:], prompts[start:])
                try:
                    replies += self._generate_chunk(requests[start:end], prompts[start:end])
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if end - start == 1:
                        raise UserError(
                            f"Question {requests[start].question_id} does not fit in memory even alone. "
                            "Lower --max_pixels or --max_new_tokens, or use --quantize 4bit."
                        ) from error
                    self.max_rows = (end - start) // 2
        return replies

    def _chunk_size(self, requests: Sequence[Request], prompts: Sequence[Prompt]) -> int:
        """How many of the first requests fit in one batch: whole questions, unless one alone is too many."""
        whole = longest_prompt = longest_reply = questions = 0
        for count, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            if not count or prompt.group != prompts[count - 1].group:
                whole, questions = count, questions + 1
            longest_prompt = max(longest_prompt, len(prompt.ids))
            longest_reply = max(longest_reply, request.max_new_tokens)
            if count and (
                count >= self.max_rows
                or (count + 1) * (longest_prompt + longest_reply) > self.max_cached_tokens
                or (questions > 1 and questions * longest_prompt > self.max_prefill_tokens)
            ):
                return whole or count
        return len(requests)

    def _generate_chunk(self, requests: Sequence[Request], prompts: Sequence[Prompt]) -> list[Reply]:
        wanted: dict[LayerPath, list[Prompt]] = defaultdict(list)
        batches: dict[tuple[Any, ...], dict[LayerPath, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            wanted[request.path].append(prompt)
            decoding_path = request.path if request.path.repeats_while_decoding else STANDARD
            key = decoding_path, bool(request.allowed), request.sampling.top_k, request.sampling.top_p
            batches[key][request.path].append(row)
        remember = any(request.max_new_tokens > 1 and not request.allowed for request in requests)
        streams = Prefill(self.model.decoder, remember).run(wanted)

        replies: dict[int, Reply] = {}
        for (decoding_path, constrained, *_), rows_by_path in batches.items():
            branches = [(streams[path], [prompts[row] for row in rows]) for path, rows in rows_by_path.items()]
            batch = Batch(self.model.decoder, branches, decoding_path)
            order = [row for rows in rows_by_path.values() for row in rows]
            asked = [requests[row] for row in order]
            made = (
                choose(self.model, batch, asked) if constrained else decode(self.model, batch, asked, self.check_every)
            )
            replies.update(zip(order, made, strict=True))
        return [replies[row] for row in range(len(requests))]

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        """A baseline only, so it is transformers' own search."""
        prompter, module = self.prompter, self.model.decoder.model
        text = prompter.text(request.chat)
        if request.chat.images:
            images = [[image.load(prompter.max_pixels) for image in request.chat.images]]
            options = {"add_special_tokens": not text.startswith(prompter.tokenizer.bos_token or "\0")}
            inputs = prompter.processor(images, [text], return_tensors="pt", **options, **prompter.image_settings)
        else:
            ids = torch.tensor([prompter.prompt(request.chat).ids])
            inputs = transformers.BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        checkpoint_settings = module.generation_config
        module.generation_config = transformers.GenerationConfig(
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=request.max_new_tokens,
            eos_token_id=self.model.end_ids,
            pad_token_id=self.model.end_ids[0],
            suppress_tokens=prompter.placeholder_ids or None,
            return_dict_in_generate=True,
            output_scores=True,
        )
        try:
            with self.model.sampling_mode(), self._weights():
                output = module.generate(**inputs.to(module.device, dtype=module.dtype))
        finally:
            module.generation_config = checkpoint_settings
        replies = []
        scores = output.sequences_scores.tolist() if width > 1 else [0.0]
        for beam, score in zip(output.sequences[:, inputs["input_ids"].shape[1] :].tolist(), scores, strict=True):
            end = next((at for at, token in enumerate(beam) if token in self.model.end_ids), len(beam))
            words = prompter.tokenizer.decode(beam[:end], skip_special_tokens=True)
            replies.append(Reply(words, tuple(beam[: end + 1]), score, truncated=end == len(beam)))
        return replies
