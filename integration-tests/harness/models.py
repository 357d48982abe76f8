"""Generates tiny base models, and downloads real ones from the Hub."""

import copy
import io
import json
from pathlib import Path

import sentencepiece
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from harness.reference import auto_class

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
PYTHIA = "EleutherAI/pythia-70m"
VOCABULARY_SIZE = 301
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_TOKENIZER_CORPUS = (
    "the quick brown fox jumps over the lazy dog while seven wizards pack boxes 中文 😀"
)
# Odd sizes, so that no kernel gets only whole tiles.
_SHARED = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA_LIKE = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_GPT2 = {"n_embd": 40, "n_layer": 2, "n_head": 4, "n_positions": 512}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 72, "num_position_embeddings": 4, "patch_size": 4}
_GEMMA_4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
_PATCH_EMBEDDER = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
PLACEHOLDERS = {"image_token_id": 297, "video_token_id": 298, "audio_token_id": 299}
# Maps a text model's type to the type and config fields of the multimodal model that wraps it.
WRAPPERS = {
    "gemma3_text": ("gemma3", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "mistral": ("mistral3", {"vision_config": _TOWER}),
    "ministral3": ("mistral3", {"vision_config": _TOWER}),
    "qwen3_5_text": ("qwen3_5", {"vision_config": _QWEN_TOWER} | PLACEHOLDERS),
    "qwen3_5_moe_text": ("qwen3_5_moe", {"vision_config": _QWEN_TOWER} | PLACEHOLDERS),
    "gemma4_text": ("gemma4", {"vision_config": _GEMMA_4_TOWER} | PLACEHOLDERS),
    "gemma4_unified_text": ("gemma4_unified", {"vision_config": _PATCH_EMBEDDER} | PLACEHOLDERS),
}


def real_model(id):
    """Returns the directory of a model, which is downloaded unless `id` is a directory."""
    if Path(id).is_dir():
        return Path(id)
    commit = Path(hf_hub_download(id, "config.json")).parent.name  # As transformers resolves it.
    patterns = ["*.json", "model*.safetensors"]
    return Path(snapshot_download(id, revision=commit, allow_patterns=patterns))


def tiny_config(family="llama", **changes):
    fields = _SHARED | (_GPT2 if family == "gpt2" else _LLAMA_LIKE) | changes
    return AutoConfig.for_model(family, **fields)


def tiny_model(directory, family="llama", *, config=None, file_size="1GB", **changes):
    """Saves a tiny model with random weights and a tokenizer, and returns its directory."""
    torch.manual_seed(0)
    config = config or tiny_config(family, **changes)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        # Perturb the initial weights, so that the output depends on the whole context.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.endswith("A_log"):  # Slow decay, so that the state outlasts a chunk.
                tensor.sub_(4)
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(directory, max_shard_size=file_size)
    tiny_tokenizer().save_pretrained(directory)
    return Path(directory)


def with_vision(text_config):
    """Returns the config of a multimodal model with this text model and a tiny vision tower."""
    family, fields = WRAPPERS[text_config.model_type]
    tying = {"tie_word_embeddings": text_config.tie_word_embeddings}
    return AutoConfig.for_model(family, text_config=text_config, **tying, **copy.deepcopy(fields))


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def save_sentencepiece(directory, added_pieces=()):
    """Saves a Llama 2 style tokenizer.model: `VOCABULARY_SIZE` pieces, then `added_pieces`."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([_TOKENIZER_CORPUS]),
        model_writer=file,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    for piece in added_pieces:
        model.pieces.add(piece=piece, type=model.SentencePiece.USER_DEFINED)
    (Path(directory) / "tokenizer.model").write_bytes(model.SerializeToString())


def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TOKENIZER_CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )
