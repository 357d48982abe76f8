"""Lists every LoRA variant that PEFT can save, as arguments of `make_adapter`."""

from harness.models import VOCABULARY_SIZE, tiny_tokenizer

PROMPT = "the quick brown fox jumps over the lazy dog, " * 6
TRAINED_TOKENS = tiny_tokenizer().encode(PROMPT)[2::-1]
LARGER = VOCABULARY_SIZE + 19


def forms(embedding, projection, norm):
    """Returns the variants by name, for a model whose modules have these names."""
    embedding_and_head = [embedding, "lm_head"]
    return {
        "plain": {"r": 5, "lora_alpha": 7.5},
        "rank-1": {"r": 1},
        "rank-above-width": {"r": 130, "lora_alpha": 32},
        "one-module": {"target_modules": [projection], "layers_to_transform": [1]},
        "regex": {"target_modules": rf"(?!.*\.0\.).*{projection}"},
        "rslora": {"r": 16, "use_rslora": True},
        "patterns": {
            "use_rslora": True,
            "rank_pattern": {rf"1\..*{projection}": 3, projection: 12},
            "alpha_pattern": {rf"0\..*{projection}": 20},
        },
        "dora": {"use_dora": True},
        "dora-embedding-and-head": {"use_dora": True, "target_modules": embedding_and_head},
        "lora-bias": {"lora_bias": True, "lora_alpha": 20},
        "bias-all": {"bias": "all", "target_modules": [projection]},
        "both-biases": {"bias": "lora_only", "lora_bias": True, "lora_alpha": 4},
        "dora-and-bias": {"bias": "all", "use_dora": True},
        "embedding": {"target_modules": [embedding]},
        "head": {"target_modules": ["lm_head"]},
        "embedding-and-head": {"target_modules": embedding_and_head},
        "embedding-tied": {"target_modules": [embedding], "ensure_weight_tying": True},
        "parameters": {
            "target_modules": [],
            "target_parameters": [f"{name}.weight" for name in (projection, *embedding_and_head)],
            # PEFT matches these against the weight's name, so the second has no effect.
            "rank_pattern": {rf"1\..*{projection}\.weight": 3},
            "alpha_pattern": {projection: 40, f"{embedding}.weight": 3},
        },
        "parameters-and-modules": {
            "target_modules": ["lm_head"],
            "target_parameters": [f"{projection}.weight"],
        },
        "saved-head": {"modules_to_save": ["lm_head"]},
        "saved-embedding": {"modules_to_save": [embedding]},
        "saved-both": {"modules_to_save": embedding_and_head},
        "saved-tied": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "saved-norms": {"modules_to_save": [norm]},
        "saved-mlp": {"modules_to_save": ["mlp"], "target_modules": [projection]},
        "larger": {"vocabulary": LARGER},
        "larger-lora": {"vocabulary": LARGER, "target_modules": embedding_and_head},
        "larger-saved-head": {"vocabulary": LARGER, "modules_to_save": ["lm_head"]},
        "larger-saved-both": {"vocabulary": LARGER, "modules_to_save": embedding_and_head},
        "larger-tokens": {"vocabulary": LARGER, "trainable_token_indices": [LARGER - 1, 301]},
        "tokens": {"trainable_token_indices": TRAINED_TOKENS},
        "tokens-by-module": {"trainable_token_indices": {embedding: TRAINED_TOKENS}},
        "tokens-of-head": {"trainable_token_indices": {"lm_head": TRAINED_TOKENS}},
        "tokens-apart": {"trainable_token_indices": {embedding: TRAINED_TOKENS, "lm_head": [7, 3]}},
    }


LLAMA = forms("embed_tokens", "v_proj", "post_attention_layernorm")
# PEFT cannot run these on a tied model.
UNTIED = LLAMA | {
    "tokens-saved-head": LLAMA["tokens"] | LLAMA["saved-head"],
    "tokens-lora-head": LLAMA["tokens"] | LLAMA["head"],
}
GPT2 = forms("wte", "attn.c_proj", "ln_2") | {"wpe": {"target_modules": ["wpe"]}}
