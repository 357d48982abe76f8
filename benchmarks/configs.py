"""Lists the configs of the models that have random weights."""

LLAMA_1B = {  # the layers of Llama 3.2 1B, with SmolLM2's vocabulary
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {  # Llama 3 8B
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
MOE_1B = {  # the layers of Granite 3.1 1B-A400M, but 18 of them
    "model_type": "qwen3_moe",
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}
MOE_30B = MOE_1B | {  # Qwen3-30B-A3B
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
HYBRID_1B = {  # the layers of Qwen3.5-0.8B, but 36 of them
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 36,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
MAMBA_300M = {  # a Granite 4 in which seven layers of eight are Mamba-2
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 768,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": 32,
    "layer_types": (["mamba"] * 3 + ["attention"] + ["mamba"] * 4) * 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "tie_word_embeddings": True,
}

# Models without a native family, and native ones with as many parameters

BLOOM_560M = {
    "model_type": "bloom",
    "vocab_size": 250880,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
GPT2_560M = BLOOM_560M | {"model_type": "gpt2"}
XGLM_560M = BLOOM_560M | {"model_type": "xglm"}  # whose requests run in lockstep
LFM2_350M = {
    "model_type": "lfm2",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 4608,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 16,
    "layer_types": ["full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)],
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_350M = LLAMA_1B | {
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 4864,
    "num_attention_heads": 16,
}
OLMOE_1B = {key: value for key, value in MOE_1B.items() if key != "moe_intermediate_size"}
OLMOE_1B |= {"model_type": "olmoe", "intermediate_size": MOE_1B["moe_intermediate_size"]}

# Fields of an adapter's `LoraConfig`
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
