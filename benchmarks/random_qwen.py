"""Qwen models with random weights, made without a download: of real size, or of real depth and tiny width."""

from importlib import resources
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig
from ttrl.rollouts.wording import Wording

# Decoder: layers, width, MLP width, heads, key heads. Encoder: layers, width, MLP width, DeepStack layers.
SIZES = {
    "2b": ((28, 2048, 6144, 16, 8), (24, 1024, 4096, [5, 11, 17])),
    "8b": ((36, 4096, 12288, 32, 8), (27, 1152, 4304, [8, 16, 24])),
    "tiny": ((12, 32, 32, 1, 1), (2, 64, 32, [0])),
}
_VOCABULARY = 151_936
_NOUNS = ("rose", "lamp", "ferry", "piano", "emu", "chair", "cup", "lotus", "camera", "barrel")
NAMES = [f"{kind} {thing}" for kind in ("red", "tall", "wild", "old") for thing in _NOUNS]
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def _tokenizer() -> hf.PreTrainedTokenizerFast:
    """Learnt from the demo's prompts, so that they take about as many tokens as with the real one."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [Wording().chat(question).turns[0] for question in load_questions(DataConfig()).questions]
    special = ["<pad>", "<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    core.train_from_iterator(
        [*texts, "user assistant Answer:", *(f" {name} {name.capitalize()}" for name in NAMES)], trainer
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<pad>")


def save(size: str, folder: Path) -> None:
    (layers, width, mlp, heads, key_heads), (depth, vision_width, vision_mlp, deepstack) = SIZES[size]
    tokenizer = _tokenizer()
    text = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "head_dim": 128}
    vision = {"depth": depth, "hidden_size": vision_width, "intermediate_size": vision_mlp, "out_hidden_size": width}
    config = hf.Qwen3VLConfig(
        text_config=text
        | {"num_attention_heads": heads, "num_key_value_heads": key_heads}
        | {"vocab_size": len(tokenizer) if size == "tiny" else _VOCABULARY, "eos_token_id": tokenizer.eos_token_id}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        vision_config=vision | {"num_heads": 16, "patch_size": 16, "deepstack_visual_indexes": deepstack},
        tie_word_embeddings=size == "2b",
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()},
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _save_processor(tokenizer, folder)


def save_narrow(family: str, folder: Path) -> None:
    """With the layers of Qwen2.5-VL-3B, Qwen3-VL-2B or Qwen3.5-2B, so that it costs the host as much as those."""
    tokenizer, is_older = _tokenizer(), family == "qwen2.5-vl"
    text = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 1, 1]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16, "depth": 24}
    if is_older:
        kind, text, vision = hf.Qwen2_5_VLConfig, text | {"num_hidden_layers": 36}, vision | {"depth": 32}
    elif family == "qwen3-vl":
        kind, text = hf.Qwen3VLConfig, text | {"num_hidden_layers": 28, "head_dim": 8}
        vision["deepstack_visual_indexes"] = [5, 11, 17]
    else:
        kind, rope = hf.Qwen3_5Config, rope | {"partial_rotary_factor": 1.0}
        text |= {"num_hidden_layers": 24, "head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()}
    torch.manual_seed(0)
    config = kind(text_config=text | {"rope_parameters": rope}, vision_config=vision, **ids)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    _save_processor(tokenizer, folder, is_older)


def _save_processor(tokenizer: hf.PreTrainedTokenizerFast, folder: Path, is_older: bool = False) -> None:
    template = (resources.files("trl") / "chat_templates/qwen3_vl.jinja").read_text()
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    images = hf.Qwen2VLImageProcessor(patch_size=14 if is_older else 16, size=size)
    kind, video = (
        (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor)
        if is_older
        else (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
    )
    kind(images, tokenizer, video(), chat_template=template).save_pretrained(folder)
