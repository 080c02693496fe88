"""Every setting of the commands. A flag, a YAML key and a Python argument have the same name."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ttrl.data.settings import DataConfig
from ttrl.rollouts.paths import Reuse, Tokens

Repair = Literal["every", "all-unreadable", "none"]


@dataclass
class RunConfig(DataConfig):
    """What training and evaluation share.

    Args:
        model: A Hub id or a folder.
        adapter: A LoRA adapter to start from: its folder, its run folder or a Hub id.
        dtype: auto is bfloat16 where the hardware has it, else float32.
        quantize: Load the decoder in 4 bits (QLoRA).
        max_pixels: The pixel budget of one image. Default: 262144 for SmolVLM, else 1003520.
        max_prompt_tokens: A longer prompt is refused.
        thinking: Let a model that has a thinking mode use it.
        engine: transformers, vllm, or your own module:factory.
        vllm_url: A running vLLM server. Default: start one on loopback.
        vllm_args: More flags for the server that is started.
        rollouts: Where a pool's variety comes from: sampling alone, or reused layers too.
        n: Rollouts for each question. Default: 6 in training, 9 in evaluation.
        paths: Layer paths for arch: auto, paper, or a list such as 6:8x2,9:11x4@0.5.
        reuse: Repeat the window over the prompt only, or at every generated token too.
        tokens: Which tokens the extra passes change.
        rotate: Vary the option order across the pool. Default: true in training, false in evaluation.
        temperature: 0 is greedy.
        top_k: Sample among this many tokens; 0 is all.
        top_p: Sample within this much probability.
        reasoning: Ask for steps before the answer. Default: for maths benchmarks and reasoning methods.
        max_new_tokens: Default: 32 for choices, 256 for open questions, 1024 with reasoning.
        reader: Your own answer reader, as module:function.
        seed: Seeds the split, the sampling and the adapter.
        output: The run folder. Default: a new one under runs/.
        resume: Finish the run in --output.
        wandb: offline keeps the log in the run folder. Default: WANDB_MODE, else offline.
        batch_size: Questions scored between two saves, on each process. Default: 8 on a CPU, else 64.
        threads: CPU threads for each process.
    """

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    adapter: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["4bit"] | None = None
    max_pixels: int | None = None
    max_prompt_tokens: int = 16_384
    thinking: bool = False
    engine: str = "transformers"
    vllm_url: str | None = None
    vllm_args: str = ""
    rollouts: Literal["temperature", "arch"] = "temperature"
    n: int | None = None
    paths: str | list[str] = "auto"
    reuse: Reuse = "prompt"
    tokens: Tokens = "all"
    rotate: bool | None = None
    temperature: float = 0.6
    top_k: int = 0
    top_p: float = 1.0
    reasoning: bool | None = None
    max_new_tokens: int | None = None
    reader: str | None = None
    seed: int = 0
    output: str | None = None
    resume: bool = False
    wandb: Literal["offline", "online", "off"] | None = None
    batch_size: int | None = None
    threads: int | None = None


@dataclass
class TrainConfig(RunConfig):
    """Train a LoRA adapter on unlabelled questions, and report what changed on held-out ones.

    Args:
        adapt: Questions to train on. The rest are held out.
        epochs: Passes over them.
        reward: majority, frequency, gated, frozen, certainty; the controls random, format, gold; or module:function.
        votes: Rollouts that vote. The first n are trained on. Default: n.
        min_agreement: The gated reward skips a question unless more than this share of the votes agree.
        preflight: Look at the first pools, and stop if training cannot work.
        guard: Stop when the model starts to collapse, and keep the last healthy adapter.
        check_every: Steps between two checks by the guard, and two checkpoints.
        balance: Discount a favourite answer on questions whose options do not rotate. Default: as rotate.
        base_vote: Also score the base model's majority vote on the held-out questions.
        lora_rank: The adapter's rank.
        lora_alpha: Its scale.
        lora_dropout: Its dropout.
        grpo: Fields of TRL's GRPOConfig.
    """

    adapt: int = 20
    epochs: int = 3
    reward: str = "majority"
    votes: int | None = None
    min_agreement: float = 0.5
    preflight: bool = True
    guard: bool = True
    check_every: int = 20
    balance: bool | None = None
    base_vote: bool = True
    lora_rank: int = 32
    lora_alpha: int = 64
    lora_dropout: float = 0.05
    grpo: dict[str, Any] = field(default_factory=dict)


@dataclass
class SelectionConfig:
    """How an answer is chosen from a pool.

    Args:
        selector: majority, confidence, critic, prm, or your own module:function.
        k: Select among the first k rollouts, and report pass@1 to pass@k. Default: the whole pool.
        skip_agreement: The critic and the PRM leave a majority of at least this share alone. Above 1, none.
        repair: Force a letter from every unreadable reply, only where all are unreadable, or never.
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
    repair: Repair = "every"
    prm: str = "ob11/Qwen-VL-PRM-7B"
    prm_url: str | None = None
    prm_mode: Literal["one-shot", "per-step"] = "one-shot"
    prm_layout: Literal["multi-turn", "single-turn"] = "multi-turn"
    prm_system_prompt: str | None = None
    imageclef: bool = False


@dataclass
class EvalConfig(SelectionConfig, RunConfig):
    """Evaluate a model or an adapter with test-time scaling.

    Args:
        method: sc, zero-shot, cot, describe, prm-bas, beam, or your own module:function.
        early_stop: Stop sampling a question once its vote is settled (sc only).
        descriptions: Descriptions of the image. Default: 4 for describe, 2 for prm-bas.
        description_tokens: The token limit of a description.
        chains: Chains for each description (describe).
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
    chains: int = 4
    beam_width: int = 4
    beam_branches: int = 2
    beam_spread: float = 0.05
    beam_depth: int = 6
    step_tokens: int = 256
