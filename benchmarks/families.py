"""A mixture of experts and a hybrid, each of about 1B random parameters, with 16 adapters."""

from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from transformers import Qwen3_5TextConfig, Qwen3MoeConfig

from benchmarks import peers
from benchmarks.shared import (
    VOCABULARY,
    Requests,
    Setup,
    in_turns,
    make_adapters,
    random_model,
    ratio,
    serve,
    speed,
    warm,
)

ADAPTERS = 16
# The layers of Granite 3.1 1B-A400M, but 18 of them.
MOE = Qwen3MoeConfig(
    vocab_size=VOCABULARY,
    hidden_size=1024,
    num_hidden_layers=18,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_experts=32,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    norm_topk_prob=True,
    tie_word_embeddings=True,
)
# The layers of Qwen3.5-0.8B, but 36 of them.
HYBRID = Qwen3_5TextConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=36,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
_ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def run(setup: Setup) -> None:
    # PEFT cannot mix adapters on experts in one batch, so it gets only the first kind.
    _compare(setup, "MoE", MOE, {"attention": _ATTENTION, "and experts": _ATTENTION | _EXPERTS})
    _compare(setup, "hybrid", HYBRID, {"all-linear": {}})


def _compare(setup: Setup, name: str, config: Any, kinds: dict[str, dict[str, Any]]) -> None:
    model = random_model(config, setup.model, (folder := setup.folder / name) / "model")
    adapters: dict[str, list[Path]] = {
        kind: make_adapters(model, folder / kind, ADAPTERS, **targets)
        for kind, targets in kinds.items()
    }
    workloads: dict[str, Requests] = {"base": [None] * ADAPTERS, **adapters}
    with serve(model, "--adapter-dir", folder) as server:
        warm(server, [adapter for some in adapters.values() for adapter in some])
        runs = {kind: partial(speed, server, each, ADAPTERS) for kind, each in workloads.items()}
        speeds = in_turns(setup.rounds, runs)
    theirs = float("nan")
    if setup.with_peft:  # one round, as it takes minutes
        with peers.peft(model, first := next(iter(adapters.values()))) as peft:
            theirs = peft(first, ADAPTERS)
    print(f"{name:<16}{'tokens/s':>10}{'of base':>10}{'of PEFT':>10}  rounds")
    for kind, figures in speeds.items():
        print(
            f"{kind:<16}{median(figures):>10.1f}{ratio(figures, speeds['base']):>10.0%}"
            f"{median(figures) / theirs:>9.1f}x  " + " ".join(f"{each:.1f}" for each in figures)
        )
    print(f"{'PEFT':<16}{theirs:>10.1f}", flush=True)
