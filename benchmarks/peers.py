"""What a user would write without ttrl: TRL's GRPOTrainer and transformers' `generate`, both unmodified."""

import contextlib
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import torch
import transformers
from measure import timed
from trl import GRPOConfig, GRPOTrainer

from ttrl import TrainConfig, extract_answer
from ttrl.commands.engines import load_weights
from ttrl.commands.session import prompter_of
from ttrl.data.load import load_questions
from ttrl.data.types import Question
from ttrl.models.adapters import lora_config
from ttrl.models.load import LoadedModel
from ttrl.models.prompts import Chat
from ttrl.rollouts.paths import STANDARD, LayerPath
from ttrl.rollouts.wording import ANSWER_CUE, Wording
from ttrl.training.recipe import RECIPE

GROUP, NEW_TOKENS = 6, 32


def train(config: TrainConfig) -> dict[str, Any]:
    """The same prompts, pixels, precision, adapter and recipe as ours."""
    prompter = prompter_of(config)
    model, processor, questions = load_weights(config, prompter), prompter.processor, load_questions(config).questions
    for name, value in prompter.image_settings.items():
        setattr(processor.image_processor, name, value)
    cue = prompter.text(Chat(("?",), prefill=ANSWER_CUE)).removeprefix(prompter.text(Chat(("?",))))
    processor.chat_template += f"{{{{- {cue!r} if add_generation_prompt }}}}"
    processor.tokenizer.padding_side = "left"

    def reward(completions: Sequence[Any], choices: Sequence[Any], **_: Any) -> list[float]:
        if config.reward == "random":
            return [float(random.random() < 0.5) for _ in completions]
        answers = [extract_answer(completion[0]["content"], choices[0]) for completion in completions]
        winner = Counter(filter(None, answers)).most_common(1)
        return [float(bool(answer) and answer == winner[0][0]) for answer in answers]

    rows = [
        {"prompt": [{"role": "user", "content": Wording().chat(q).turns[0]}], "choices": list(q.choices)}
        | {"image": q.images[0].load(prompter.max_pixels)}
        for q in questions
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            num_train_epochs=config.epochs,
            temperature=config.temperature,
            max_completion_length=NEW_TOKENS,
            generation_kwargs={"suppress_tokens": prompter.placeholder_ids},
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            **RECIPE,
        )
        trainer = GRPOTrainer(
            model.module,
            reward,
            arguments,
            datasets.Dataset.from_list(rows),
            processing_class=processor,
            peft_config=lora_config(model, config.lora_rank, config.lora_alpha, config.lora_dropout),
        )
        seconds = timed(trainer.train)[1]
    return {"seconds": seconds / trainer.state.global_step, "prompts": trainer.state.global_step}


def generate(model: LoadedModel, question: Question, **options: Any) -> list[str]:
    prompter, chat = model.prompter, Wording().chat(question)
    images = [[image.load(prompter.max_pixels) for image in chat.images]]
    inputs = prompter.processor(
        images, [prompter.text(chat)], return_tensors="pt", add_special_tokens=False, **prompter.image_settings
    ).to(model.module.device, dtype=model.module.dtype)
    settings = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS,
        eos_token_id=model.end_ids,
        pad_token_id=model.end_ids[0],
        suppress_tokens=prompter.placeholder_ids,
        **options,
    )
    replies = model.module.generate(**inputs, generation_config=settings)[:, inputs["input_ids"].shape[1] :]
    return prompter.tokenizer.batch_decode(replies, skip_special_tokens=True)


@contextlib.contextmanager
def reusing(model: LoadedModel, path: LayerPath) -> Iterator[None]:
    """Hooks that repeat the path's window over the prompt, leaving the cache alone."""
    layers, seen = model.decoder.layers, {}

    def remember(layer: Any, _: Any, options: dict[str, Any]) -> None:
        seen[layer] = options | {"cache": None}

    def repeat(_: Any, __: Any, hidden: torch.Tensor) -> torch.Tensor:
        for _ in range(path.repeats - 1 if hidden.shape[1] > 1 else 0):
            output = hidden
            for index in path.window:
                output = layers[index].forward(output, **seen[layers[index]])
            hidden = torch.lerp(hidden, output, path.strength)
        return hidden

    with contextlib.ExitStack() as hooks:
        if path != STANDARD:
            for index in path.window:
                hooks.enter_context(layers[index].register_forward_pre_hook(remember, with_kwargs=True))
            hooks.enter_context(layers[path.last - 1].register_forward_hook(repeat))
        yield
