"""A contrastive model, such as SigLIP or CLIP, as a voter: it scores each name by how well it captions the photo."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ttrl.data.images import UnreadableImage
from ttrl.data.types import Question
from ttrl.errors import NotFinite
from ttrl.rewards.panel import Contrast
from ttrl.rollouts.wording import in_a_caption

TEMPLATES = ("This is a photo of {name}.", "a photo of {subject}.", "{name}")
# A photo that one of these captions better than any class does is of no listed class.
_ANYTHING = [
    "something",
    "an object",
    "a thing",
    "something else",
    "a scene",
    "an animal",
    "a person",
    "a vehicle",
    "furniture",
    "food",
    "a building",
    "a plant",
    "a tool",
    "text",
    "a landscape",
    "a musical instrument",
    "clothing",
    "a flower",
    "a device",
    "a drawing",
]
_MARGIN = 1.5  # by which it must do so
_NO_MATCH = -8.3  # SigLIP's scores have a scale of their own, on which a caption that fits is seldom below this
_PIXELS = 448 * 448  # beyond what its processor keeps
# On a CPU, larger batches outgrow the memory that the allocator keeps, and every layer faults its pages in anew.
_IMAGES_ON_A_CPU, _TEXTS_ON_A_CPU, _ON_A_GPU = 4, 16, 256


class Contrastive:
    def __init__(self, module: Any, processor: Any, lost: dict[str, str]) -> None:
        """A question whose image cannot be read is noted in `lost`."""
        self._module, self._processor, self._lost = module.eval(), processor, lost
        self._texts: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, questions: Sequence[Question], candidates: Sequence[Sequence[str]]) -> list[Contrast | None]:
        with ThreadPoolExecutor() as threads:
            loaded = list(threads.map(self._images, questions))
        if not any(loaded):
            return [None] * len(questions)
        inputs = self._processor(images=list(chain(*loaded)), return_tensors="pt")
        looks = self._embed(self._module.get_image_features, inputs, _IMAGES_ON_A_CPU).split(list(map(len, loaded)))
        anything = _ANYTHING if questions[0].otherwise else []
        if unread := [name for name in dict.fromkeys(chain(*candidates, anything)) if name not in self._texts]:
            self._read(unread)

        results: list[Contrast | None] = []
        scale, bias = float(self._module.logit_scale.exp()), getattr(self._module, "logit_bias", None)
        tables = {
            names: torch.stack([self._texts[n] for n in (*names, *anything)]) for names in map(tuple, set(candidates))
        }
        for images, names in zip(looks, candidates, strict=True):
            look = images.mean(0)
            scores = (scale * tables[tuple(names)] @ look + float(0 if bias is None else bias)).numpy()
            none = scores[len(names) :].max(initial=_NO_MATCH - 100, keepdims=True) - _MARGIN
            none = none if bias is None else (none + _NO_MATCH) / 2
            results.append(
                Contrast(scores[: len(names)], look.numpy(), none if anything else None) if len(images) else None
            )
        return results

    def _images(self, question: Question) -> list[Image.Image]:
        try:
            return [] if question.id in self._lost else [image.load(_PIXELS) for image in question.images]
        except UnreadableImage as error:
            self._lost[question.id] = str(error)
            return []

    def _read(self, names: Sequence[str]) -> None:
        words = [{"name": name.replace("_", " ").lower(), "subject": in_a_caption(name)} for name in names]
        texts = [template.format(**one) for one in words for template in TEMPLATES]
        length = self._module.config.text_config.max_position_embeddings  # SigLIP was trained on padded texts
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        rows = self._embed(self._module.get_text_features, self._processor(text=texts, **options), _TEXTS_ON_A_CPU)
        self._texts.update(zip(names, rows.view(len(names), len(TEMPLATES), -1).mean(1), strict=True))

    def _embed(self, encode: Callable[..., Any], inputs: Any, on_a_cpu: int) -> Tensor:
        device = self._module.device
        inputs, size = inputs.to(device, dtype=self._module.dtype), on_a_cpu if device.type == "cpu" else _ON_A_GPU
        batches = zip(*(values.split(size) for values in inputs.values()), strict=True)
        output = torch.cat(
            [encode(**dict(zip(inputs, one, strict=True)), return_dict=True).pooler_output for one in batches]
        )
        if not output.isfinite().all():
            raise NotFinite(
                "The contrastive model's features are not finite. Its weights may be damaged; or try --dtype."
            )
        return torch.nn.functional.normalize(output.float(), dim=1).cpu()
