"""From a chat to token ids, through the checkpoint's own template. Needs no weights."""

import copy
import functools
import hashlib
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache, cachedmethod
from PIL import Image

from ttrl.data.images import Picture
from ttrl.errors import UserError
from ttrl.models.families import FAMILIES, family_of
from ttrl.models.reply_tree import ReplyTree

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_PLACEHOLDER = re.compile(r"image|img|video|vision|row_\d+_col_", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"
_END_OF_THINKING = "\n</think>\n\n"


@functools.cache
def plain_picture(colour: str, width: int, height: int) -> Picture:
    buffer = io.BytesIO()
    Image.new("RGB", (width, height), colour).save(buffer, "PNG")
    return Picture(f"<{colour}>", buffer.getvalue)


@dataclass(frozen=True)
class Chat:
    turns: tuple[str, ...]  # user, assistant, user, ...; the images open the first
    images: tuple[Picture, ...] = ()
    system: str = ""
    prefill: str = ""  # the start of the reply, which the model continues
    thought: bool = False  # the prefill is the model's own writing, from inside any thinking block that it opens with


@dataclass(frozen=True)
class Prompt:
    """Token ids and the images behind them. Different images give the same ids, so equality covers both."""

    ids: tuple[int, ...] = field(compare=False)
    images: tuple[Picture, ...] = field(default=(), compare=False)
    group: str = ""  # prompts of one group share the work for their common prefix: a photo's, or a question's
    replies: ReplyTree | None = None  # that follow it
    chat: Chat = field(default=Chat(()), compare=False)  # for a model's own forward
    key: str = field(init=False)

    def __post_init__(self) -> None:
        content = repr((self.ids, [image.digest for image in self.images]))
        object.__setattr__(self, "key", hashlib.sha256(content.encode()).hexdigest()[:32])


class Prompter:
    def __init__(
        self,
        config: Any,
        processor: Any,
        max_pixels: int | None = None,
        max_prompt_tokens: int = 16_384,
        thinking: bool = False,
        template: str | None = None,
    ) -> None:
        if template and template != processor.chat_template:
            processor = copy.deepcopy(processor)
            processor.chat_template = template
        self.config = config
        self.family = family_of(config)
        self.processor = processor
        self.tokenizer = processor.tokenizer if self.family.sees_images else processor
        if not processor.chat_template:
            raise UserError("The model has no chat template. Use its instruction-tuned version.")
        self.thinking = thinking
        self.most_images = 1  # in a prompt that was checked
        self.expands = self.family in FAMILIES.values()  # a picture's tokens are the same in every prompt
        self.max_pixels = max_pixels or self.family.default_max_pixels
        self.image_settings = self.family.image_settings(getattr(processor, "image_processor", None), self.max_pixels)
        self.layer_count: int = config.get_text_config().num_hidden_layers
        context = getattr(config.get_text_config(), "max_position_embeddings", max_prompt_tokens)
        self.max_prompt_tokens = min(max_prompt_tokens, context)

        added = self.tokenizer.added_tokens_decoder
        special = {token.content for token in added.values() if token.special}
        in_template = {t.content for t in added.values() if t.content.strip() and t.content in processor.chat_template}
        self._special, self._control = _any_of(special), _any_of(special | in_template)
        named = {getattr(config, name) for name in ("image_token_id", "video_token_id") if getattr(config, name, None)}
        by_text = {index for index, token in added.items() if token.special and _PLACEHOLDER.search(token.content)}
        self.placeholder_ids: list[int] = sorted(n for n in named | by_text if n < config.get_text_config().vocab_size)

        self.expansions: LRUCache[str, str] = LRUCache(1024)  # by digest, the text that stands for a picture
        self._inputs: LRUCache[Chat, Any] = LRUCache(2)
        self.prompts: LRUCache[tuple[Chat, str], Prompt] = LRUCache(256)
        opening = self._render(Chat(("?",)))
        self.opens_think_block = opening.rstrip().endswith("<think>")
        self._gap = "" if opening[-1].isspace() else " "  # SmolVLM's template ends in "Assistant:"
        self.end_of_turn = self._find_end_of_turn()

    def _find_end_of_turn(self) -> int:
        """Gemma's is not its tokenizer's end of text."""
        turns = [self.message("user", "?"), self.message("assistant", "\a")]
        closing = self.processor.apply_chat_template(turns, tokenize=False).rpartition("\a")[2]
        added = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(closing, add_special_tokens=False)
        return next((token for token in ids if token in added and added[token].special), self.tokenizer.eos_token_id)

    def messages(self, chat: Chat) -> list[dict[str, Any]]:
        """The turns, with control tokens that were typed in them made harmless. The prefill is not among them."""
        turns = [("system", chat.system)] if chat.system else []
        turns += [("assistant" if number % 2 else "user", text) for number, text in enumerate(chat.turns)]
        messages = [self.message(role, _defuse(self._control, text)) for role, text in turns]
        if chat.images:
            messages[bool(chat.system)]["content"][:0] = [{"type": "image"} for _ in chat.images]
        return messages

    def message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.family.sees_images else text}

    def prefill(self, chat: Chat) -> str:
        closing = _END_OF_THINKING if self.opens_think_block and not self.starts_thinking(chat) else ""
        # It may be the model's own text, so its think tags stay live.
        return closing + _defuse(self._special, chat.prefill.lstrip(" "))

    def starts_thinking(self, chat: Chat) -> bool:
        """Some templates always open a thinking block. A cue such as "Answer:" must come after its end."""
        return self.opens_think_block and (chat.thought or not chat.prefill)

    def _render(self, chat: Chat) -> str:
        options = {"enable_thinking": self.thinking} if "enable_thinking" in self.processor.chat_template else {}
        return self.processor.apply_chat_template(
            self.messages(chat), add_generation_prompt=True, tokenize=False, **options
        )

    def text(self, chat: Chat) -> str:
        """The prompt as the model reads it, with one placeholder for each image."""
        return self._render(chat) + (self._gap + self.prefill(chat) if chat.prefill else "")

    @cachedmethod(lambda self: self.prompts)
    def prompt(self, chat: Chat, group: str = "") -> Prompt:
        text, group = self.text(chat), "".join(image.digest for image in chat.images) or group
        if chat.images and not self.expands:
            return Prompt(tuple(self.stock_inputs(chat)["input_ids"][0].tolist()), chat.images, group, chat=chat)
        if chat.images:
            first, *rest = text.split(self.processor.image_token)
            text = first + "".join(self._expansion(image) + part for image, part in zip(chat.images, rest, strict=True))
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        ids = self.tokenizer.encode(text, add_special_tokens=self.family.sees_images and not has_start)
        return Prompt(tuple(ids), chat.images, group, chat=chat)

    def stock_inputs(self, chat: Chat, *more_ids: int) -> Any:
        """For the model's own `forward` and `generate`."""
        import torch

        inputs = copy.copy(self._stock_inputs(chat))
        more = torch.tensor([more_ids], dtype=torch.long)
        fills = {"input_ids": more, "attention_mask": more * 0 + 1, "token_type_ids": more * 0}
        for name in inputs:
            if (fill := fills.get(name.removeprefix("mm_"))) is not None:
                inputs[name] = torch.cat([inputs[name], fill], dim=1)
        return inputs

    @cachedmethod(lambda self: self._inputs)
    def _stock_inputs(self, chat: Chat) -> Any:
        import transformers

        if not chat.images:
            ids = self.prompt(chat).ids
            return transformers.BatchFeature({"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, "pt")
        text, images = self.text(chat), [[image.load(self.max_pixels) for image in chat.images]]
        options = {"add_special_tokens": not text.startswith(self.tokenizer.bos_token or "\0")}
        return self.processor(images=images, text=[text], return_tensors="pt", **options, **self.image_settings)

    def continuation(self, chat: Chat, words: str) -> tuple[int, ...]:
        """The tokens with which the reply to `chat` would say `words`."""
        gap = ("" if chat.prefill[-1].isspace() else " ") if chat.prefill else self._gap
        # After a colon, since some tokenizers put a space of their own at the start of a text.
        before = self.tokenizer.encode(":", add_special_tokens=False) if gap else []
        ids = self.tokenizer.encode(":" * bool(gap) + gap + _defuse(self._control, words), add_special_tokens=False)
        return tuple(ids[len(before) :])

    def first_token(self, chat: Chat, word: str) -> int:
        return self.continuation(chat, word)[-1]

    @cachedmethod(lambda self: self.expansions, key=lambda _, picture: picture.digest)
    def _expansion(self, picture: Picture) -> str:
        return self.process(picture.load(self.max_pixels))[0]

    def process(self, image: Image.Image) -> tuple[str, dict[str, Any]]:
        """The text that stands for the picture, and the vision tower's inputs."""
        inputs = self.processor(
            images=[[image]],
            text=[self.processor.image_token],
            return_tensors="pt",
            add_special_tokens=False,
            **self.image_settings,
        )
        expansion = self.tokenizer.decode(inputs["input_ids"][0], clean_up_tokenization_spaces=False)
        return expansion, {
            name: value for name, value in inputs.items() if not name.endswith(_TEXT_INPUTS) or "pixel" in name
        }

    def check(self, chats: Iterable[tuple[str, Chat]]) -> None:
        """Refuse, by question id, a prompt that this model cannot take. Nothing is ever cut to fit."""
        image_bound = 0
        for name, chat in chats:
            self.most_images = max(self.most_images, len(chat.images))
            if chat.images and not self.family.sees_images:
                raise UserError(f"Question {name} has an image, and the model reads only text.")
            if chat.images and not image_bound:
                side = int(self.max_pixels**0.5)
                image_bound = 2 * len(self.prompt(Chat(("",), (plain_picture("red", side, side),))).ids)
            # A token covers at least a byte, so nearly every prompt passes without being tokenised.
            bound = sum(len(turn.encode()) for turn in chat.turns) + image_bound * len(chat.images) + 256
            if bound > self.max_prompt_tokens and (length := len(self.prompt(chat).ids)) > self.max_prompt_tokens:
                raise UserError(
                    f"Question {name} takes {length:,} tokens, over the limit of {self.max_prompt_tokens:,} "
                    "(--max_prompt_tokens, or the model's context). Shorten it or lower --max_pixels."
                )


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    # Looks ahead, so that a token inside another one is found too.
    return re.compile(f"(?=(?:{'|'.join(re.escape(token) for token in sorted(tokens)) or '(?!)'}))(.)")


def _defuse(tokens: re.Pattern[str], text: str) -> str:
    # Done in the text rather than in the tokenizer, so that it holds on a vLLM server too.
    return tokens.sub(rf"\1{_ZERO_WIDTH_SPACE}", text)
