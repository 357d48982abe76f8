"""Builds tiny models with vision towers, and images for them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig

from harness.families import ALTERNATING, GEMMA, HYBRID, rope
from harness.models import tiny_config, tiny_model, tiny_tokenizer
from harness.reference import logprobs

_GEMMA_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
_OTHER_TOKENS = ["<|image_pad|>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_VOCABULARY = {"vocab_size": 320, "pad_token_id": None}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 2}
_QWEN = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_2_5 = _QWEN | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 72}
_QWEN_3 = _QWEN_2_5 | {"num_position_embeddings": 16}
_MROPE = rope("default", mrope_section=[2, 2, 2]) | {"head_dim": 12}
_QWEN_PROCESSOR = "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
# The type and the fields of the text model, the fields of the whole, and the image processor.
MODELS = {
    "gemma3": (
        ("gemma3_text", GEMMA | ALTERNATING | {"sliding_window": 40}),
        {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 64},
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
    ),
    "smolvlm": (("llama", {}), {"vision_config": _SIGLIP, "scale_factor": 4}, ("SmolVLM", _TILES)),
    "qwen2_vl": (
        ("qwen2_vl_text", _MROPE),
        {"vision_config": _QWEN | {"embed_dim": 16, "hidden_size": 72}},
        _QWEN_PROCESSOR,
    ),
    "qwen2_5_vl": (
        ("qwen2_5_vl_text", _MROPE),
        {"vision_config": _QWEN_2_5 | {"window_size": 16, "fullatt_block_indexes": [1]}},
        _QWEN_PROCESSOR,
    ),
    "qwen3_vl": (
        ("qwen3_vl_text", _MROPE),
        {"vision_config": _QWEN_3 | {"deepstack_visual_indexes": [0, 1]}},
        _QWEN_PROCESSOR,
    ),
    "qwen3_5": (
        (
            "qwen3_5_text",
            HYBRID | rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
        ),
        {"vision_config": _QWEN_3},
        _QWEN_PROCESSOR,
    ),
}


def tiny_vision_model(directory, family):
    """Saves a tiny model of the family, and returns its tokenizer and image processor."""
    (text_type, text_fields), fields, (processor, options) = MODELS[family]
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(
        {"additional_special_tokens": [*_GEMMA_TOKENS.values(), *_OTHER_TOKENS]}
    )
    is_qwen = family.startswith("qwen")
    image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>" if is_qwen else "<image>")
    text = tiny_config(text_type, **text_fields | _VOCABULARY).to_dict()
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=True, **fields)
    config.image_token_id = image_token_id
    tiny_model(directory, config=config)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(directory)
    images = getattr(transformers, f"{processor}ImageProcessorPil")(**options)
    if family == "gemma3":
        tokenizer = type(tokenizer).from_pretrained(directory, extra_special_tokens=_GEMMA_TOKENS)
        transformers.Gemma3Processor(images, tokenizer, _TEMPLATE, 64).save_pretrained(directory)
    elif family == "smolvlm":
        template = _TEMPLATE.replace("<boi>", "<image>")
        transformers.Idefics3Processor(images, tokenizer, 16, template).save_pretrained(directory)
    else:
        images.save_pretrained(directory)
    return tokenizer, images


def picture(seed, width=48, height=40):
    pixels = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def token_types(config, ids):
    """Returns the arguments that tell transformers' model which tokens are image tokens."""
    is_image = (torch.tensor([ids]) == config.image_token_id).long()
    if config.model_type.startswith("gemma"):
        return {"token_type_ids": is_image}
    if config.model_type.startswith("qwen"):
        return {"mm_token_type_ids": is_image}
    return {}


def user_message(*parts):
    """Builds a chat of one message. Each part is a text, an image file's bytes, or a URL."""

    def content_part(part):
        if isinstance(part, str) and "://" not in part:
            return {"type": "text", "text": part}
        url = part if isinstance(part, str) else data_url(part)
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": [content_part(part) for part in parts]}]


def image_chat_error(response, messages, processor, reference):
    """Checks a chat's prompt token ids, and returns the largest error in its output's logprobs."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(messages, return_tensors="pt", **options)
    assert inputs["input_ids"][0].tolist() == response["prompt_token_ids"]
    [choice] = response["choices"]
    ids = response["prompt_token_ids"] + choice["token_ids"]
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    expected = logprobs(reference, ids, **pixels, **token_types(reference.config, ids))
    served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    return float((served - expected[-len(served) :]).abs().max())
