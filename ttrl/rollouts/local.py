"""The transformers engine."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, groupby, islice
from typing import Any, TypeVar

import numpy
import torch
import transformers

from ttrl.data.images import Picture
from ttrl.errors import UserError
from ttrl.models.decode import DecodeBatch
from ttrl.models.decoder import Decoder
from ttrl.models.layer_reuse import reusing
from ttrl.models.limits import limits_of
from ttrl.models.load import LoadedModel
from ttrl.models.logprobs import reply_logprobs
from ttrl.models.own_forward import OwnBatch, OwnForward
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prefill import Prefill
from ttrl.models.prompts import Prompt
from ttrl.models.reply_tree import reply_tree
from ttrl.rollouts.sampling import decode
from ttrl.rollouts.types import Offers, Ranking, Reply, Request

_Job = TypeVar("_Job", Request, Ranking)
_Result = TypeVar("_Result")

CACHE_SHARE = 3  # keys and values may take one part in so many of a card
_CPU_CACHE_BYTES = 1 << 30
_TREE_TOKENS = 2048  # beside its first prompt: a tree's mask grows with the square of its length


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class TransformersEngine:
    offers = Offers(ranks=True, embeds=True)

    def __init__(
        self, model: LoadedModel, weights: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> None:
        """`weights` is entered around each call, for an engine that samples with the adapter switched off."""
        self.model, self.prompter = model, model.prompter
        self._weights = weights
        decoder, config = model.decoder, model.decoder.config
        self.limits = limits_of(decoder.device)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        bytes_per_token = len(decoder.layers) * heads * head_size * (torch.float32.itemsize + decoder.dtype.itemsize)
        on_gpu = decoder.device.type == "cuda"
        budget = (
            torch.cuda.get_device_properties(decoder.device).total_memory // CACHE_SHARE if on_gpu else _CPU_CACHE_BYTES
        )
        self.max_cached_tokens = budget // bytes_per_token

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return self._in_chunks(self._generate_chunk, requests)

    def rank(self, rankings: Sequence[Ranking]) -> list[list[float]]:
        return self._in_chunks(self._rank_chunk, rankings)

    def expect(self, pictures: Iterable[Picture]) -> None:
        if isinstance(self.model.decoder, Decoder):
            self.model.decoder.encoder.expect(pictures)

    def embed(self, picture: Picture) -> numpy.ndarray | None:
        with self.model.sampling_mode():
            return None if (look := self.model.decoder.prepare(picture)) is None else look.numpy()

    def _in_chunks(
        self, work: Callable[[Sequence[_Job], Sequence[Prompt]], list[_Result]], jobs: Sequence[_Job]
    ) -> list[_Result]:
        results: list[_Result] = []
        lanes: dict[Hashable, list[int]] = defaultdict(list)
        for number, job in enumerate(jobs):
            lanes[tuple(image.digest for image in job.chat.images) or job.question_id].append(number)
        order = list(chain(*lanes.values()))
        jobs = [jobs[number] for number in order]
        rows = self.limits.rows  # lowered for this call alone: the next questions may well be smaller
        with self.model.sampling_mode(), self._weights():
            while (start := len(results)) < len(jobs):
                prompts: list[Prompt] = []
                try:
                    prompts = self._next_chunk(jobs[start : start + rows + 1], rows)
                    results += work(jobs[start : start + len(prompts)], prompts)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if (rows := (len(prompts) or rows) // 2) < 1:
                        raise UserError(
                            f"Question {jobs[start].question_id} does not fit in memory even alone. "
                            "Lower --max_pixels or --max_new_tokens, or use --quantize 4bit."
                        ) from error
        return [results[at] for at in numpy.argsort(order)]

    def _next_chunk(self, jobs: Sequence[_Job], rows: int) -> list[Prompt]:
        """The prompts of as many jobs as fit in one batch: all those of a photo, unless they alone are too many."""
        prompts, is_fused = list[Prompt](), self.model.decoder.is_fused
        whole = questions = tree = widest = longest_prompt = longest_reply = 0
        for count, job in enumerate(jobs):
            for image in job.chat.images:  # first, so that its pixels are prepared once, or not at all
                self.model.decoder.prepare(image)
            prompt = self.prompter.prompt(job.chat, job.question_id)
            if not count or prompt.group != prompts[-1].group:
                whole, questions, tree = count, questions + 1, 0
            elif prompt != prompts[-1]:
                tree += len(prompt.ids) - len(os.path.commonprefix([prompt.ids, prompts[-1].ids]))
            longest_prompt = max(longest_prompt, len(prompt.ids))
            if isinstance(job, Ranking):
                widest = max(widest, len(prompt.ids) + tree + len(reply_tree(job.replies).ids))
            else:
                widest, longest_reply = max(widest, len(prompt.ids) + tree), max(longest_reply, job.max_new_tokens)
            copies = questions * widest if is_fused else (count + 1) * longest_prompt
            if count and (
                count >= rows
                or tree > _TREE_TOKENS
                or (longest_reply and copies + (count + 1) * longest_reply > self.max_cached_tokens)
                or (questions > 1 and questions * widest > self.limits.prefill_tokens)
            ):
                return prompts[: whole or count]
            prompts.append(prompt)
        return prompts

    def _rank_chunk(self, rankings: Sequence[Ranking], prompts: Sequence[Prompt]) -> list[list[float]]:
        wanted = defaultdict(list)
        for ranking, prompt in zip(rankings, prompts, strict=True):
            wanted[ranking.path].append((prompt, ranking.replies))
        values = {path: iter(sums.tolist()) for path, sums in reply_logprobs(self.model.decoder, wanted).items()}
        return [list(islice(values[ranking.path], len(ranking.replies))) for ranking in rankings]

    def _generate_chunk(self, requests: Sequence[Request], prompts: Sequence[Prompt]) -> list[Reply]:
        if isinstance(decoder := self.model.decoder, OwnForward):
            return self._generate_plainly(decoder, requests)
        wanted: dict[LayerPath, list[Prompt]] = defaultdict(list)
        batches: dict[tuple[Any, ...], dict[LayerPath, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            wanted[request.path].append(prompt)
            decoding_path = request.path if request.path.repeats_while_decoding else STANDARD
            key = decoding_path, request.sampling.top_k, request.sampling.top_p
            batches[key][request.path].append(row)
        states = Prefill(decoder, any(request.max_new_tokens > 1 for request in requests)).run(wanted)

        replies: dict[int, Reply] = {}
        for (decoding_path, *_), rows_by_path in batches.items():
            starts = [(states[path], [prompts[row] for row in rows]) for path, rows in rows_by_path.items()]
            order = [row for rows in rows_by_path.values() for row in rows]
            asked = [requests[row] for row in order]
            batch = DecodeBatch(decoder, starts, decoding_path, max(request.max_new_tokens for request in asked))
            replies.update(zip(order, decode(self.model, batch, asked, self.limits.steps_between_checks), strict=True))
        return [replies[row] for row in range(len(requests))]

    def _generate_plainly(self, decoder: OwnForward, requests: Sequence[Request]) -> list[Reply]:
        replies = []
        for (chat, path, *_), some in groupby(requests, lambda r: (r.chat, r.path, r.sampling.top_k, r.sampling.top_p)):
            with reusing(decoder.model, path):
                asked = list(some)
                replies += decode(self.model, OwnBatch(decoder, chat, len(asked)), asked, 1)
        return replies

    def beam_search(self, request: Request, width: int) -> list[Reply]:
        """A baseline only, so it is transformers' own search."""
        prompter, module = self.prompter, self.model.decoder.model
        inputs = prompter.stock_inputs(request.chat)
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
