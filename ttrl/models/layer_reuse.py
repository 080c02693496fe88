"""Layer reuse: the extra passes of a path; and hooks that add them to a model's own `forward` and `generate`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from ttrl.errors import UserError
from ttrl.models.decoder import run_layers
from ttrl.models.families import layers_of
from ttrl.models.paths import STANDARD, LayerPath, check_depth


def window_passes(
    path: LayerPath,
    first_pass: Tensor,
    run_window: Callable[[Tensor], Tensor],
    is_image: Tensor | None = None,
    is_reply: Tensor | None = None,
) -> Iterator[Tensor]:
    """The state after one pass of the window, after two, and so on. Tokens of `is_reply` keep their first pass."""
    state, total = first_pass, first_pass
    yield first_pass
    for passes in count(2):
        output = run_window(state)
        result = state = output if path.strength == 1 else torch.lerp(state, output, path.strength)
        if path.tokens != "all" and is_image is not None:
            result = state = torch.where(~is_image if path.tokens == "language" else is_image, state, first_pass)
            if path.tokens == "vision-mean":
                total = total.float() + state
                result = torch.where(is_image, (total / passes).to(state.dtype), first_pass)
        yield result if is_reply is None else torch.where(is_reply, first_pass, result)


def after_window(path: LayerPath, *arguments: Any) -> Tensor:
    return next(islice(window_passes(path, *arguments), path.repeats - 1, None))


@contextlib.contextmanager
def reusing(base: Any, path: LayerPath, prompt_length: int = 0) -> Iterator[None]:
    """In a call of `forward`, any tokens beyond `prompt_length` are a reply."""
    layers = layers_of(base)
    check_depth([path], len(layers))
    passes = _Passes(layers, path, getattr(base.config, "image_token_id", None), prompt_length)
    # Before the next layer, not after the window's last: Qwen3-VL adds image features between the two.
    following = layers[path.last] if path.last < len(layers) else _final_norm(base.get_decoder())
    with contextlib.ExitStack() as hooks:
        if path != STANDARD:
            for part, hook in [
                (base.base_model, passes.see_tokens),
                (layers[0], passes.begin),
                *((layers[index], passes.remember) for index in path.window),
                (following, passes.repeat),
            ]:
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
            own = vars(base).get("generate")
            hooks.callback(partial(setattr, base, "generate", own) if own else partial(delattr, base, "generate"))
            base.generate = passes.around(base.generate)
        yield


def _final_norm(decoder: Any) -> Any:
    return getattr(decoder, "norm", None) or [part for part in decoder.children() if "Norm" in type(part).__name__][-1]


class _Passes:
    def __init__(self, layers: Any, path: LayerPath, image_token: int | None, prompt_length: int) -> None:
        self._layers, self._path, self._image_token = layers, path, image_token
        self._options: dict[Any, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self._generating, self._prompt_length = bool(prompt_length), prompt_length

    def around(self, generate: Any) -> Any:
        @functools.wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._generating, self._prompt_length = True, 0
            try:
                return generate(*args, **kwargs)
            finally:
                self._generating = False

        return wrapped

    def see_tokens(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._ids = arguments[0] if arguments else options.get("input_ids")
        if self._ids is None and self._path.tokens != "all":
            raise UserError("To tell vision from language tokens, layer reuse needs input_ids.")

    def begin(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        cache = options.get("cache")
        self._is_first = cache is None or not cache.get_seq_length()
        # Without a cache, `generate` shows the prompt again with the reply after it.
        if self._is_first and not (self._generating and self._prompt_length):
            self._prompt_length = arguments[0].shape[1]
        if cache is not None and self._is_first and self._path.repeats_while_decoding:
            vars(cache).pop("reorder_cache", None)
            cache.spares = []
            cache.spares = [copy.deepcopy(cache) for _ in range(self._path.repeats - 1)]  # one for each extra pass
            reorders = [kept.reorder_cache for kept in (cache, *cache.spares)]
            cache.reorder_cache = lambda beams: [reorder(beams) for reorder in reorders]

    def remember(self, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._options[layer] = arguments[1:], options

    def repeat(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        path, first_pass = self._path, arguments[0]
        if not (self._is_first or path.repeats_while_decoding):
            return None
        is_image = None if path.tokens == "all" else (self._ids == (self._image_token or -1))[..., None]  # type: ignore[index]
        is_reply = torch.arange(first_pass.shape[1], device=first_pass.device)[:, None] >= self._prompt_length
        passes = count()

        def run_window(state: Tensor) -> Tensor:
            return run_layers(partial(self._call, next(passes)), path.window, state)

        result = after_window(path, first_pass, run_window, is_image, None if path.repeats_while_decoding else is_reply)
        return (result, *arguments[1:]), options

    def _call(self, number: int, index: int, hidden: Tensor) -> Tensor:
        layer = self._layers[index]
        arguments, options = self._options[layer][0], dict(self._options[layer][1])
        if options.get("cache") is not None and self._path.repeats_while_decoding:
            options["cache"] = options["cache"].spares[number]
        elif "cache" in options:
            options["cache"] = None
            if (mask := options.get("attention_mask")) is not None:  # a static cache makes it wider than the prompt
                options["attention_mask"] = mask[..., : hidden.shape[1]]
        return layer.forward(hidden, *arguments, **options)
