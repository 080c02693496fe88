"""A Qwen3-VL of real size with random weights, made without a download."""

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
    core.train_from_iterator([*texts, "user assistant Answer:"], trainer)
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
    template = (resources.files("trl") / "chat_templates/qwen3_vl.jinja").read_text()
    images = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
    hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=template).save_pretrained(folder)
