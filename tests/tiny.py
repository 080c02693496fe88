"""Tiny random checkpoints of every family, with real processors and the families' real chat templates."""

from importlib import resources

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FAMILIES = ["smolvlm", "smolvlm2", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "internvl", "gemma3", "text"]
# Other models that people bring, and whether the fast engine runs them.
OTHERS = dict.fromkeys(["qwen2-vl", "qwen3-vl-moe", "qwen3.5-moe", "llava-onevision", "mistral3", "glm4v"], True)
OTHERS |= {"gemma4": False, "lfm2-vl": False}
LAYERS = 8

_CORPUS = ["Answer: A B C D E + - \n\nAnswer with the letter of the correct option. What colour is the square?"] * 9
_QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOL_TOKENS = ["<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", "<video>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_INTERNVL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def _template(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def make_tokenizer(end, special, named=None, **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", end, *special, *(named or {}).values()]
    core.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token="<pad>", extra_special_tokens=named or {}, **options
    )


def _text(tokenizer, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    return (
        sizes | ids | {"vocab_size": len(tokenizer), "num_hidden_layers": LAYERS, "tie_word_embeddings": False} | more
    )


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _smolvlm(prefix):
    tokenizer = make_tokenizer("<end_of_utterance>", _SMOL_TOKENS)
    images = getattr(hf, f"{prefix}ImageProcessor")(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    video = {"video_processor": hf.SmolVLMVideoProcessor()} if prefix == "SmolVLM" else {}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=images, tokenizer=tokenizer, image_seq_len=4, chat_template=_template("smolvlm"), **video
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=_VISION | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )


def qwen_processor(name, template, patch=4, largest=64 * 64):
    tokenizer = make_tokenizer("<|im_end|>", _QWEN_TOKENS)
    tokenizer.add_tokens(["<think>", "</think>"])
    size = {"shortest_edge": 4 * patch * patch, "longest_edge": largest}
    video = hf.Qwen2VLVideoProcessor() if name.startswith("Qwen2") else hf.Qwen3VLVideoProcessor()
    images = hf.Qwen2VLImageProcessor(patch_size=patch, size=size)
    processor = getattr(hf, f"{name}Processor")(images, tokenizer, video, chat_template=_template(template))
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return processor, dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS[1:]), strict=True))


def _qwen(family):
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
    vision["out_hidden_size"] = 32
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    if family == "qwen2.5-vl":
        processor, ids = qwen_processor("Qwen2_5_VL", "qwen2_5_vl")
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
        text = _text(processor.tokenizer, rope_parameters=rope)
        return processor, hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
    if family == "qwen2-vl":
        processor, ids = qwen_processor("Qwen2VL", "qwen2_5_vl")
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        text = _text(processor.tokenizer, rope_parameters=rope)
        return processor, hf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    vision["num_position_embeddings"] = 16
    moe = "Moe" * family.endswith("moe")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if moe else {}
    if family.startswith("qwen3-vl"):
        processor, ids = qwen_processor("Qwen3VL", "qwen3_vl")
        vision["deepstack_visual_indexes"] = [0, 1, 2]
        text = _text(processor.tokenizer, head_dim=16, rope_parameters=rope, **experts)
        return processor, getattr(hf, f"Qwen3VL{moe}Config")(text_config=text, vision_config=vision, **ids)
    processor, ids = qwen_processor("Qwen3VL", "qwen3_5_think")
    rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text = _text(processor.tokenizer, head_dim=16, rope_parameters=rope, linear_num_value_heads=2, **linear)
    text |= experts | ({"shared_expert_intermediate_size": 16} if moe else {})
    return processor, getattr(hf, f"Qwen3_5{moe}Config")(text_config=text, vision_config=vision, **ids)


def _internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>"], named | {"video_token": "<video>"})
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=2)
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, _INTERNVL_TEMPLATE)
    return processor, hf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=_VISION | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )


def _gemma():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = make_tokenizer("<end_of_turn>", ["<bos>", "<start_of_turn>"], named, bos_token="<bos>")
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    # The window is shorter than the prompts, so that it matters.
    kinds = ["sliding_attention", "full_attention"] * (LAYERS // 2)
    return hf.Gemma3Processor(images, tokenizer, _template("gemma3"), image_seq_length=4), hf.Gemma3Config(
        text_config=_text(tokenizer, head_dim=16, query_pre_attn_scalar=16, sliding_window=12, layer_types=kinds),
        vision_config=_VISION | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )


def _chatml(image):
    return _INTERNVL_TEMPLATE.replace("<IMG_CONTEXT>", image)


def _llava_onevision():
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>"], {"image_token": "<image>", "video_token": "<video>"})
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}
    images = hf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, **grids)
    processor = hf.LlavaOnevisionProcessor(
        images, tokenizer, hf.LlavaOnevisionVideoProcessor(), 4, "full", _chatml("<image>")
    )
    return processor, hf.LlavaOnevisionConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=_VISION | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 16},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        **grids,
    )


def _mistral3():
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    images = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
    return hf.PixtralProcessor(images, tokenizer, 8, 2, _chatml("[IMG]")), hf.Mistral3Config(
        text_config=_text(tokenizer, model_type="mistral", head_dim=16, sliding_window=None),
        vision_config=_VISION | {"model_type": "pixtral", "image_size": 64, "patch_size": 8},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )


def _glm4v():
    marks = [
        "<|begin_of_image|>",
        "<|end_of_image|>",
        "<|begin_of_video|>",
        "<|end_of_video|>",
        "<|image|>",
        "<|video|>",
    ]
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>", *marks])
    images = hf.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 8192})
    template = _chatml("<|begin_of_image|><|image|><|end_of_image|>")
    names = [f"{kind}_token_id" for kind in ("image_start", "image_end", "video_start", "video_end", "image", "video")]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return hf.Glm4vProcessor(images, tokenizer, hf.Glm4vVideoProcessor(), template), hf.Glm4vConfig(
        text_config=_text(tokenizer, rope_parameters=rope),
        vision_config=vision | {"patch_size": 4, "image_size": 32},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )


def _gemma4():
    named = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio", "video")}
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>"], named)
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    shared = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
    kinds = ["sliding_attention", "full_attention"] * (LAYERS // 2)
    text = _text(tokenizer, head_dim=16, global_head_dim=16, sliding_window=12, layer_types=kinds, **shared)
    vision = _VISION | {"patch_size": 4, "pooling_kernel_size": 2, "head_dim": 8, "num_key_value_heads": 2}
    return hf.Gemma4Processor(*parts, _chatml("<image>")), hf.Gemma4Config(
        text_config=text,
        vision_config=vision | {"position_embedding_size": 280},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(named[name]) for name in ("image_token", "video_token")},
    )


def _lfm2_vl():
    named = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>"], named | {"image_thumbnail": "<|img_thumbnail|>"})
    sizes = {"encoder_patch_size": 8, "min_image_tokens": 1, "max_image_tokens": 9, "do_image_splitting": False}
    processor = hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(**sizes), tokenizer, _chatml("<image>"))
    return processor, hf.Lfm2VlConfig(
        text_config=_text(tokenizer, model_type="lfm2", layer_types=["conv", "full_attention"] * (LAYERS // 2)),
        vision_config=_VISION | {"model_type": "siglip2_vision_model", "patch_size": 8, "num_patches": 16},
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=16,
    )


def _text_only():
    tokenizer = make_tokenizer("<|im_end|>", ["<|im_start|>"], chat_template=_template("smollm2"))
    return tokenizer, hf.LlamaConfig(**_text(tokenizer))


def _contrastive(family):
    tokenizer = make_tokenizer("<eos>", [], model_input_names=["input_ids"])
    text = _VISION | {"vocab_size": len(tokenizer), "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 1}
    config = hf.AutoConfig.for_model(
        family, text_config=text, vision_config=_VISION | {"image_size": 32, "patch_size": 8}
    )
    if family == "clip":
        return hf.CLIPProcessor(hf.CLIPImageProcessor(size=32, crop_size=32), tokenizer), config
    return hf.SiglipProcessor(hf.SiglipImageProcessor(size={"height": 32, "width": 32}), tokenizer), config


def build(family, folder):
    if family in ("siglip", "clip"):
        processor, config = _contrastive(family)
        torch.manual_seed(0)
        hf.AutoModel.from_config(config).save_pretrained(folder)
        processor.save_pretrained(folder)
        return
    if family.startswith("qwen"):
        processor, config = _qwen(family)
    elif family.startswith("smolvlm"):
        processor, config = _smolvlm("SmolVLM" if family == "smolvlm2" else "Idefics3")
    else:
        builders = {"internvl": _internvl, "gemma3": _gemma, "text": _text_only, "llava-onevision": _llava_onevision}
        builders |= {"mistral3": _mistral3, "glm4v": _glm4v, "gemma4": _gemma4, "lfm2-vl": _lfm2_vl}
        processor, config = builders[family]()
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    model = (hf.AutoModelForCausalLM if family == "text" else hf.AutoModelForImageTextToText).from_config(config)
    tokenizer = getattr(processor, "tokenizer", processor)
    _teach_letters(model, tokenizer)
    # Settings that would ruin a pool, if anything took them from the checkpoint.
    model.generation_config = hf.GenerationConfig(
        do_sample=True, top_k=1, temperature=1e-6, eos_token_id=tokenizer.eos_token_id, pad_token_id=0
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


@torch.no_grad()
def _teach_letters(model, tokenizer):
    """Make the model mostly write the letters A to D, in a way that depends on every layer and on the image."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 0.9 / weight[0].numel() ** 0.5)
        if name.endswith(("o_proj.weight", "down_proj.weight", "out_proj.weight")) and len(weight) == 32:
            weight[0] = 0  # the first unit stays a constant, which the head uses as a bias
    embeddings = model.get_input_embeddings()
    embeddings.weight.normal_(0, 1)[:, 0] = 12
    embeddings.weight /= float(getattr(embeddings, "embed_scale", 1))
    head = model.get_output_embeddings().weight
    head[:, 0] = 0
    head[[tokenizer.encode(f" {letter}", add_special_tokens=False)[0] for letter in "ABCD"], 0] = 2.0
    head[tokenizer.eos_token_id, 0] = 1.8
