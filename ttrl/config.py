"""Every setting of the commands. A flag, a YAML key and a Python argument have the same name.

None means that ttrl derives the value. A docstring's first line heads its group of flags in --help.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from ttrl.data.types import DataConfig
from ttrl.models.paths import Reuse, Tokens

_AT_LEAST_ONE = (
    "limit subset n max_pixels max_prompt_tokens max_new_tokens batch_size threads adapt epochs votes check_every "
    "questions_per_step lora_rank lora_alpha k descriptions description_tokens "
    "chains beam_width beam_branches beam_depth step_tokens"
)
RANGES = dict.fromkeys(_AT_LEAST_ONE.split(), (1, math.inf)) | {
    **dict.fromkeys(("top_k", "cache_gb", "learning_rate"), (0, math.inf)),
    "seed": (0, 2**31),
    "top_p": (1e-6, 1),
    "temperature": (0, 100),
    "min_agreement": (0, 1),
    "lora_dropout": (0, 0.99),
}

Metric = Literal["exact", "relaxed", "anls", "vqa"]


@dataclass
class ModelConfig:
    """The model.

    Args:
        model: A Hub id or a folder. An adapter brings its own. predict also takes a contrastive model.
        adapter: A LoRA adapter to start from: its folder, its run folder or a Hub id.
        dtype: auto is bfloat16 where the hardware has it, else float32.
        quantize: Load the decoder in 4 bits (QLoRA). An adapter brings its own, and none overrides that.
        max_pixels: The pixel budget of one image. Default: 1003520; for InternVL 2408448; for SmolVLM 262144, or
            four times that where the pictures are larger and the questions are no class list.
        max_prompt_tokens: A longer prompt is refused.
        thinking: Let a model that has a thinking mode use it.
        engine: transformers, vllm, or your own module:factory.
        vllm_url: A running vLLM server. Default: start one on loopback.
        vllm_args: More flags for the server that is started.
        cache_gb: Disk space for image encodings, which later runs reuse. 0 turns that off.
    """

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    adapter: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["4bit", "none"] | None = None
    max_pixels: int | None = None
    max_prompt_tokens: int = 16_384
    thinking: bool = False
    engine: str = "transformers"
    vllm_url: str | None = None
    vllm_args: str = ""
    cache_gb: float = 5.0


@dataclass
class PoolConfig:
    """Asking and voting.

    Args:
        ask: letters shows a list; names ranks each option's text as the reply; auto takes names where the questions
            share one list. Default: auto, but letters in eval.
        instruction: The line after the question, in place of the built-in one. An adapter brings its own.
        wording: How an open question is asked. classic is that of 0.2.0, and of its adapters.
        system: A system prompt. An adapter brings its own.
        consult: Voters besides the pool: auto, none, or some of names,caption,blank,neighbours,wordings,
            module:function. Default: auto, but none for letters in eval.
        teacher: A further voter, and may repeat: a contrastive model such as SigLIP, another VLM, a sheet of labels, or
            module:function. The run is then not label-free.
        teacher_url: An OpenAI-compatible server that holds the last teacher. Your photos are sent there.
        answers: A file of answers that you checked, such as the one that the report saves. The vote learns from them.
        rollouts: Where a pool's variety comes from: sampling alone, or reused layers too.
        n: Rollouts for each question; also -n, for torchrun. Default: 6 in training, else 9.
        paths: Layer paths for arch: auto, paper, or a list such as 6:8x2,9:11x4@0.5.
        reuse: Repeat the window over the prompt only, or at every generated token too.
        tokens: Which tokens the extra passes change.
        rotate: Vary the option order across the pool. Default: true, but false in eval.
        temperature: 0 is greedy. Default: 0.6, or 1 for the exact gradient.
        top_k: Sample among this many tokens; 0 is all.
        top_p: Sample within this much probability.
        reasoning: Ask for steps before the answer. Default: for maths benchmarks and reasoning methods.
        max_new_tokens: Default: 32; 256 for open questions in another wording; 1024 with reasoning.
        reader: Your own answer reader, as module:function.
    """

    ask: Literal["auto", "letters", "names"] | None = None
    consult: str | list[str] | None = None
    rollouts: Literal["temperature", "arch"] = "temperature"
    n: int | None = None
    paths: str | list[str] = "auto"
    reuse: Reuse = "prompt"
    tokens: Tokens = "all"
    rotate: bool | None = None
    temperature: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    reasoning: bool | None = None
    max_new_tokens: int | None = None
    reader: str | None = None
    teacher: str | list[str] | None = None
    teacher_url: str | None = None
    answers: str | None = None
    instruction: str | None = None
    system: str | None = None
    wording: Literal["brief", "classic"] = "brief"


@dataclass
class RunConfig(PoolConfig, ModelConfig, DataConfig):
    """The run.

    Args:
        metric: How open answers are scored. Default: the benchmark's own rule, else exact.
        shares: Give the sheet a column for each class, with its share of the vote.
        seed: Seeds the sampling and the adapter.
        output: The run folder. Default: a new one under runs/.
        resume: Finish the run in --output.
        wandb: offline keeps the log in the run folder. Default: WANDB_MODE, else offline.
        batch_size: Questions scored between two saves, on each process. Default: 8 on a CPU, else 64.
        threads: CPU threads for each process.
    """

    seed: int = 0
    output: str | None = None
    resume: bool = False
    wandb: Literal["offline", "online", "off"] | None = None
    batch_size: int | None = None
    threads: int | None = None
    metric: Metric | None = None
    shares: bool = False


@dataclass
class TrainConfig(RunConfig):
    """Training.

    Args:
        adapt: Questions to train on. The rest are held out. Default: half, from 20 to 256; 20 if sampled.
        split_seed: Picks them.
        score_on: Another file or folder to score on, in place of held-out questions.
        epochs: Passes over them. Default: as many as make 400 visits (200 on open questions), up to 3; 3 if sampled.
        questions_per_step: Across all processes. Default: 4; or one for each process, if sampled.
        gradient: exact is GRPO's expected gradient, for options and short answers. auto takes it wherever it can,
            except in the papers' recipe (--ask letters --consult none).
        loss: sft is plain cross-entropy on the rewarded answers, with no KL: a baseline.
        learning_rate: Default: the paper's 1e-5. For the exact gradient it falls to 0, from that times the root of
            --questions_per_step; on a model up to 1,024 wide, from ten times more (five on open questions).
        revote: Hold the vote anew in each epoch, with the adapter as it is then.
        reward: majority, frequency, gated, frozen, certainty; the controls random, format, gold; or module:function.
        votes: Rollouts that vote. The first n are trained on. Default: n.
        min_agreement: The gated reward skips a question unless more than this share of the votes agree.
        preflight: Look at the first pools, and stop if training cannot work.
        guard: Stop when the model starts to collapse, and keep the last healthy adapter.
        check_every: Steps between two checks by the guard, and two checkpoints. Default: a third of the run,
            and at least 20 questions.
        balance: Discount a favourite answer on questions whose options do not rotate. Default: as rotate.
        base_vote: Also score the untrained model's vote on the held-out questions.
        final_vote: Label the sheet by the trained model's vote. false takes its greedy answer, which is faster.
        lora_rank: The adapter's rank.
        lora_alpha: Its scale.
        lora_dropout: Its dropout. Default: 0, or 0.05 if sampled.
        grpo: Fields of TRL's GRPOConfig, as in --grpo.beta 0.04.
    """

    adapt: int | None = None
    split_seed: int = 0
    score_on: str | None = None
    epochs: int | None = None
    gradient: Literal["auto", "exact", "sampled"] = "auto"
    learning_rate: float | None = None
    revote: bool = False
    reward: str = "majority"
    votes: int | None = None
    min_agreement: float = 0.5
    preflight: bool = True
    guard: bool = True
    check_every: int | None = None
    balance: bool | None = None
    base_vote: bool = True
    lora_rank: int = 32
    lora_alpha: int = 64
    lora_dropout: float | None = None
    grpo: dict[str, Any] = field(default_factory=dict)
    loss: Literal["grpo", "sft"] = "grpo"
    questions_per_step: int | None = None
    final_vote: bool = True


@dataclass
class SelectionConfig:
    """Choosing an answer from a pool.

    Args:
        selector: majority, confidence, critic, prm, or your own module:function.
        k: Select among the first k rollouts, and report pass@1 to pass@k. Default: the whole pool.
        skip_agreement: The critic and the PRM leave a majority of at least this share alone. Above 1, none.
        repair: Force an answer from every unreadable reply, only where all are unreadable, or never.
        prm: The process reward model: a Hub id, a folder, or your own scorer as module:function.
        prm_url: A vLLM server that holds the PRM.
        prm_mode: Score a whole chain at once, or average its steps.
        prm_layout: A turn for each step, as Qwen-VL-PRM was trained; or one turn, as the EXAMS-V paper called it.
        prm_system_prompt: A file with the PRM's system prompt.
        imageclef: Also write submission.zip for ImageCLEF.
    """

    selector: str = "majority"
    k: int | None = None
    skip_agreement: float = 0.625
    repair: Literal["every", "all-unreadable", "none"] = "every"
    prm: str = "ob11/Qwen-VL-PRM-7B"
    prm_url: str | None = None
    prm_mode: Literal["one-shot", "per-step"] = "one-shot"
    prm_layout: Literal["multi-turn", "single-turn"] = "multi-turn"
    prm_system_prompt: str | None = None
    imageclef: bool = False


@dataclass
class EvalConfig(SelectionConfig, RunConfig):
    """The method.

    Args:
        method: sc, zero-shot, cot, describe, prm-bas, beam, or your own module:function.
        early_stop: Stop sampling a question once its vote is settled (sc only).
        descriptions: Descriptions of the image. Default: 4 for describe, 2 for prm-bas.
        description_tokens: The token limit of a description.
        chains: Chains for each description (describe). Default: 4, or as many as make up --n.
        beam_width: The first width, B0 (prm-bas).
        beam_branches: Continuations of each beam, B.
        beam_spread: The width halves when scores spread by more than this, tau.
        beam_depth: Rounds, d.
        step_tokens: The token limit of a step. The last round gets four times as many.
    """

    method: str = "sc"
    early_stop: bool = False
    descriptions: int | None = None
    description_tokens: int = 1024
    chains: int | None = None
    beam_width: int = 4
    beam_branches: int = 2
    beam_spread: float = 0.05
    beam_depth: int = 6
    step_tokens: int = 256


@dataclass
class RescoreConfig(SelectionConfig):
    """Rescoring. Settings that are not given stay the run's.

    Args:
        metric: How open answers are scored.
        shares: Give the sheet a column for each class, with its share of the vote.
        answers: A file of ids and right answers, such as the one that the report saves.
        reader: Your own answer reader, as module:function.
        engine: The engine for the critic, if the run used one of your own.
        vllm_url: The server for the critic, if the run used vLLM.
        vllm_args: More flags for a server that is started for it.
        data: Where the run's data lies now, for a judge that needs the images.
        wandb: Default: WANDB_MODE, else offline, or off if the run's was.
        output: The new run folder. Default: beside the original.
    """

    answers: str | None = None
    reader: str | None = None
    engine: str | None = None
    vllm_url: str | None = None
    vllm_args: str | None = None
    data: str | None = None
    metric: Metric | None = None
    shares: bool | None = None
    wandb: Literal["offline", "online", "off"] | None = None
    output: str | None = None
