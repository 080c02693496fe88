"""What a user would write without ttrl: TRL's GRPOTrainer and transformers' `generate`, both unmodified."""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import datasets
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from ttrl import TrainConfig, extract_answer
from ttrl.commands.engines import prompter_of
from ttrl.data.load import load_questions
from ttrl.data.types import Question
from ttrl.models.adapters import lora_config
from ttrl.models.kernels import attention_for
from ttrl.models.load import LoadedModel, load_model
from ttrl.models.prompts import Chat, Prompter
from ttrl.processes import world
from ttrl.rollouts.types import Sampling
from ttrl.rollouts.wording import ANSWER_CUE, Wording
from ttrl.training.recipe import RECIPE

GROUP, NEW_TOKENS = 6, 32


def write_every_token() -> None:
    """In this process no reply ends early, so that both sides do the same work. Neither samples a placeholder."""
    plain = Prompter.__init__

    def banning_the_end(prompter: Prompter, *arguments: Any, **settings: Any) -> None:
        plain(prompter, *arguments, **settings)
        prompter.placeholder_ids += [prompter.end_of_turn, prompter.tokenizer.eos_token_id]

    Prompter.__init__ = banning_the_end


def load_weights(config: TrainConfig) -> LoadedModel:
    return load_model(config.model, prompter_of(config), world().device, config.dtype)


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def train(config: TrainConfig) -> dict[str, Any]:
    """The same prompts, pixels, precision, adapter and recipe as ours. The first step, a warm-up, is not counted."""
    if config.reasoning:
        write_every_token()
    model, questions, wording = load_weights(config), load_questions(config).questions, Wording(bool(config.reasoning))
    prompter, processor = model.prompter, model.prompter.processor
    model.module.set_attn_implementation("sdpa")  # transformers' own
    for name, value in prompter.image_settings.items():
        setattr(processor.image_processor, name, value)
    cue = prompter.text(Chat(("?",), prefill=ANSWER_CUE)).removeprefix(prompter.text(Chat(("?",))))
    if wording.is_direct:
        processor.chat_template += f"{{{{- {cue!r} if add_generation_prompt }}}}"
    processor.tokenizer.padding_side = "left"

    def reward(completions: Sequence[Any], choices: Sequence[Any], **_: Any) -> list[float]:
        if config.reward == "random":
            return [float(random.random() < 0.5) for _ in completions]
        answers = [extract_answer(completion[0]["content"], choices[0]) for completion in completions]
        winner = Counter(filter(None, answers)).most_common(1)
        return [float(bool(answer) and answer == winner[0][0]) for answer in answers]

    rows = [
        {"prompt": [{"role": "user", "content": wording.chat(q).turns[0]}], "choices": list(q.choices)}
        | {"image": q.images[0].load(prompter.max_pixels)}
        for q in questions
    ]
    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            num_train_epochs=config.epochs,
            temperature=Sampling.temperature,
            max_completion_length=config.max_new_tokens or NEW_TOKENS,
            activation_checkpointing=False,  # its fastest ordinary setting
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
            callbacks=[clock],
            peft_config=lora_config(model, config.lora_rank, config.lora_alpha, config.lora_dropout or 0.0),
        )
        trainer.train()
    return {"seconds": (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)}


def generate(model: LoadedModel, question: Question, wording: Wording, **options: Any) -> list[str]:
    prompter, chat = model.prompter, wording.chat(question)
    images = [[image.load(prompter.max_pixels) for image in chat.images]]
    inputs = prompter.processor(
        images, [prompter.text(chat)], return_tensors="pt", add_special_tokens=False, **prompter.image_settings
    ).to(model.module.device, dtype=model.module.dtype)
    settings = transformers.GenerationConfig(
        max_new_tokens=wording.token_limit(question),
        eos_token_id=model.end_ids,
        pad_token_id=model.end_ids[0],
        suppress_tokens=prompter.placeholder_ids,
        **options,
    )
    model.module.set_attn_implementation("sdpa")  # transformers' own
    replies = model.module.generate(**inputs, generation_config=settings)[:, inputs["input_ids"].shape[1] :]
    model.module.set_attn_implementation(attention_for(model.module.config, model.module.device, model.module.dtype))
    return prompter.tokenizer.batch_decode(replies, skip_special_tokens=True)
