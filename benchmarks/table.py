"""Lists every benchmark, with its model, its workloads and its contenders.

A `Load` has 128 prompt tokens and 64 greedy output tokens unless it says otherwise. The default
contender is lorabay with default flags and without speculation. Entries with the same name run one
after the other, each on fresh servers. docs/performance.md has the results.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import accuracy, loads, measures, speculation
from benchmarks.configs import (
    ATTENTION,
    BLOOM_560M,
    GPT2_560M,
    HYBRID_1B,
    LFM2_350M,
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_350M,
    MAMBA_300M,
    MOE_1B,
    OLMOE_1B,
    XGLM_560M,
)
from benchmarks.contenders import Lorabay
from benchmarks.fairness import FAIRNESS_TABLE
from benchmarks.gpu.table import GPU_TABLE
from benchmarks.interfaces import INTERFACES, Feature, Job
from benchmarks.loads import SAMPLED, STREAMED, Load
from benchmarks.models import TINY_LLAMA, Adapters, RandomModel
from benchmarks.peers import (
    LlamaCpp,
    LorabayOnGGUF,
    OnnxRuntime,
    Peft,
    SentenceTransformers,
    VisionTransformers,
)
from benchmarks.runner import Benchmark, Workload
from benchmarks.speculation import Task
from harness.models import GRANITE, MINILM, MODERNBERT, MPNET, SMOL, SMOLVLM

# Adapters, whose ranks are 8, 16, 8, 32, 16, 8, 16, 64 unless they say otherwise

_RANK_16 = Adapters(1, ranks=[16])
_RANK_1 = Adapters(1, ranks=[1], config={"target_modules": ["q_proj"]}, std=0.1)
_EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

# Workloads that several benchmarks share

_MANY = Load(Adapters(32), requests=32, concurrency=16)
_LOADS_OF_1B = {
    "base": Load(None, requests=8, concurrency=8),
    "many": Load(Adapters(8), requests=8, concurrency=8),
    "single": Load(_RANK_16, requests=1, concurrency=1),
}
_PASSAGES = partial(
    loads.embeddings, adapters=None, texts=48, tokens=range(20, 201), concurrency=16
)

_ORDER = {
    "type": "object",
    "properties": {"product": {"type": "string"}, "quantity": {"type": "integer"}},
    "required": ["product", "quantity"],
    "additionalProperties": False,
}
_CHAT_FIELDS: dict[str, dict[str, Any]] = {
    "text": {},
    "JSON schema": {"response_format": {"type": "json_schema", "schema": _ORDER}},
    "tool call": {
        "tools": [{"type": "function", "function": {"name": "order", "parameters": _ORDER}}],
        "tool_choice": "required",
    },
}


def _serial(model: str | RandomModel, flags: str, batch_size: int) -> Benchmark:
    workloads: dict[str, Workload] = {}
    for adapters in (Adapters(batch_size), _RANK_16):
        for name, fields in {"greedy": {}, "top_p 0.9": SAMPLED}.items():
            load = Load(adapters, adapters.count, concurrency=adapters.count, fields=fields)
            label = f"{adapters.count} at once: {name}"
            workloads[label] = partial(measures.serial_share, load=load)
    contenders = {"lorabay": Lorabay(flags, prepare=measures.install_probe)}
    return Benchmark("serial", model, workloads, contenders=contenders)


def _speculation(name: str, task: Task) -> Benchmark:
    decode = partial(speculation.decode_speed, task=task)
    return Benchmark(
        "speculation",
        SMOL,
        workloads={
            f"{name}, 1 at once": partial(decode, requests=4, concurrency=1),
            f"{name}, 4 at once": partial(decode, requests=8, concurrency=4),
            f"{name}, 16 at once": partial(decode, requests=16, concurrency=16),
        },
        contenders={"no drafts": Lorabay(), "drafts": Lorabay(speculation=True)},
    )


def _interfaces(model: str, feature: Feature, **sizes: int) -> Benchmark:
    label = f"{feature}, {sizes['texts']} texts of {sizes['words']} words"
    jobs = {f"{label}: {name}": Job(name, feature, Adapters(5), **sizes) for name in INTERFACES}
    return Benchmark("interfaces", model, jobs)


def _transformers(
    label: str, config: dict[str, Any], native: dict[str, Any], adapters: Adapters
) -> Benchmark:
    """Compares a model that transformers runs with a native one, which cannot take its adapters."""
    base = f"{label}: base"
    return Benchmark(
        "transformers",
        RandomModel(config),
        workloads={
            base: Load(None, requests=16, concurrency=16),
            f"{label}: many": Load(adapters, requests=16, concurrency=16),
        },
        contenders={
            "native": Lorabay(model=RandomModel(native), only=[base]),
            "transformers": Lorabay(),
            "transformers, int4": Lorabay("--quantize int4", only=[base]),
        },
    )


def _granite(label: str, model: str | RandomModel) -> Benchmark:
    return Benchmark(
        "granite",
        model,
        workloads={
            f"{label}: base": Load(None, requests=16, concurrency=16),
            f"{label}: many": Load(Adapters(16), requests=16, concurrency=16),
        },
        contenders={
            "native": Lorabay("--model-impl native"),
            "transformers": Lorabay("--model-impl transformers"),
        },
    )


def _cold_load(rank: int, dtype: torch.dtype) -> Benchmark:
    adapter = Adapters(1, ranks=[rank], std=0.002, dtype=dtype)
    workload = partial(measures.cold_load, adapters=adapter)
    return Benchmark("cold-load", SMOL, {f"rank {rank}, {dtype}": workload})


TABLE = [
    Benchmark(
        "throughput",
        SMOL,
        workloads={
            "base": Load(None, requests=32, concurrency=16),
            "many": _MANY,
            "single": Load(_RANK_16, requests=3, concurrency=1),
        },
        contenders={
            "lorabay": Lorabay(),
            "llama.cpp, BF16": LlamaCpp("BF16"),
            "PEFT": Peft(),
            "lorabay, AVX2": Lorabay(kernels="avx2"),  # where the CPU has something faster
        },
        roofline=True,
    ),
    Benchmark("throughput", SMOL, once={"first many": _MANY, "after it": measures.memory}),
    Benchmark(
        "quantized",
        RandomModel(LLAMA_1B),
        workloads=_LOADS_OF_1B,
        contenders={
            "lorabay, int8": Lorabay("--quantize int8"),
            "llama.cpp, Q8_0": LlamaCpp("Q8_0"),
            "lorabay, int4": Lorabay("--quantize int4"),
            "llama.cpp, Q4_0": LlamaCpp("Q4_0"),
        },
    ),
    Benchmark(
        "gguf",
        RandomModel(LLAMA_1B),
        workloads=_LOADS_OF_1B,
        once={"size: weights": measures.weight_size},
        contenders={
            "lorabay, Q4_K_M": LorabayOnGGUF(weights="Q4_K_M"),
            "llama.cpp, Q4_K_M": LlamaCpp("Q4_K_M"),
        },
    ),
    Benchmark(
        "long-prompt",
        SMOL,
        workloads={"6,000 tokens": Load(None, 1, 1, prompt_tokens=6000, output_tokens=1)},
        contenders={"lorabay": Lorabay(), "llama.cpp, BF16": LlamaCpp("BF16", slots=1)},
    ),
    Benchmark(
        "hybrid-prefill",
        RandomModel(LLAMA_1B),
        workloads={"1,024 tokens": Load(None, 1, 1, prompt_tokens=1024, output_tokens=1)},
        contenders={
            "dense": Lorabay("--quantize int4"),
            "hybrid": Lorabay("--quantize int4", model=RandomModel(HYBRID_1B)),
        },
    ),
    _interfaces(SMOL, "generate", texts=150, words=7, output_tokens=3),
    _interfaces(SMOL, "generate", texts=3, words=700, output_tokens=90),
    _interfaces(SMOL, "chat", texts=45, words=37, output_tokens=21),
    _interfaces(MINILM, "embed", texts=2000, words=6),
    _interfaces(MINILM, "embed", texts=70, words=230),
    Benchmark(
        "formats",
        RandomModel(LLAMA_1B),
        workloads=_LOADS_OF_1B,
        contenders={
            "int4": Lorabay("--quantize int4"),
            "NF4": Lorabay("--quantize nf4"),  # which has the layout of bitsandbytes' own files
            "GPTQ": Lorabay(model=RandomModel(LLAMA_1B, "gptq-act-order")),
            "NVFP4": Lorabay(model=RandomModel(LLAMA_1B, "nvfp4")),
        },
    ),
    Benchmark(
        "accuracy",
        SMOL,
        once={"logprobs": partial(accuracy.logprob_error, adapters=Adapters(8), output_tokens=100)},
        adapters=Adapters(8),
        contenders={
            "lorabay, bfloat16": Lorabay(),
            "PEFT, bfloat16": Peft(),
            "lorabay, int8": Lorabay("--quantize int8"),
            "llama.cpp, Q8_0": LlamaCpp("Q8_0"),
            "lorabay, int4": Lorabay("--quantize int4"),
            "llama.cpp, Q4_0": LlamaCpp("Q4_0"),
            "lorabay, nf4": Lorabay("--quantize nf4"),
        },
    ),
    Benchmark(
        "large",
        RandomModel(LLAMA_8B),
        once={"start": measures.start_time, "many": _LOADS_OF_1B["many"], "end": measures.memory},
        contenders={"lorabay": Lorabay("--quantize int4")},
    ),
    _serial(SMOL, "", batch_size=16),
    _serial(RandomModel(LLAMA_1B), "--quantize int4", batch_size=8),
    Benchmark(
        "variants",
        SMOL,
        workloads={
            "many": _MANY,
            "streamed": replace(_MANY, fields=STREAMED),
            "top_p 0.9": replace(_MANY, fields=SAMPLED),
            "DoRA": replace(_MANY, adapters=Adapters(32, config={"use_dora": True})),
            "64 at once": Load(Adapters(64), requests=64, concurrency=64),
            "long prompts": Load(Adapters(8), requests=8, concurrency=8, prompt_tokens=2000),
        },
        roofline=True,
    ),
    Benchmark(
        "variants",
        RandomModel(LLAMA_1B | {"vocab_size": 128256}),
        workloads={"1B model": Load(Adapters(16), requests=16, concurrency=16)},
        roofline=True,
    ),
    Benchmark(
        "families",
        RandomModel(MOE_1B),
        workloads={
            "MoE: base": Load(None, requests=16, concurrency=16),
            "MoE: attention": Load(Adapters(16, config=ATTENTION), requests=16, concurrency=16),
            "MoE: and experts": Load(Adapters(16, config=_EXPERTS), requests=16, concurrency=16),
        },
        # PEFT takes minutes for a round, and cannot mix adapters on experts in a batch.
        contenders={"lorabay": Lorabay(), "PEFT": Peft(only=["MoE: attention"], max_rounds=1)},
    ),
    Benchmark(
        "families",
        RandomModel(HYBRID_1B),
        workloads={
            "hybrid: base": Load(None, requests=16, concurrency=16),
            "hybrid: many": Load(Adapters(16), requests=16, concurrency=16),
        },
        contenders={"lorabay": Lorabay(), "PEFT": Peft(only=["hybrid: many"], max_rounds=1)},
    ),
    Benchmark(
        "model-impl",
        SMOL,
        workloads={"many": _MANY},
        contenders={
            "native": Lorabay("--model-impl native"),
            "transformers": Lorabay("--model-impl transformers"),
        },
    ),
    _transformers("Bloom", BLOOM_560M, GPT2_560M, Adapters(16)),
    _transformers("LFM2", LFM2_350M, LLAMA_350M, Adapters(16)),
    _transformers("OLMoE", OLMOE_1B, MOE_1B, Adapters(16, config=ATTENTION)),
    _transformers("XGLM", XGLM_560M, GPT2_560M, Adapters(16)),
    _granite("dense", GRANITE),
    _granite("Mamba-2", RandomModel(MAMBA_300M)),
    Benchmark(
        "chat",
        SMOL,
        workloads={
            name: partial(loads.chat, load=replace(_MANY, fields=fields), question="Order {} mugs.")
            for name, fields in _CHAT_FIELDS.items()
        },
    ),
    Benchmark(
        "embeddings",
        MINILM,
        workloads={
            name: partial(
                loads.embeddings,
                adapters=adapters,
                texts=512,
                tokens=range(20, 201),
                concurrency=64,
            )
            for name, adapters in {"base": None, "32 adapters": Adapters(32)}.items()
        },
        contenders={
            "lorabay, 16 bits": Lorabay("--dtype bfloat16"),
            "ONNX Runtime": OnnxRuntime("Xenova/all-MiniLM-L6-v2", only=["base"]),
            "sentence-transformers": SentenceTransformers(only=["base"]),
            "lorabay, float32": Lorabay(),
        },
    ),
    Benchmark(
        "modernbert",
        MODERNBERT,
        workloads={
            "base": _PASSAGES,
            "8 adapters": partial(_PASSAGES, adapters=Adapters(8)),
            "2,000 tokens": partial(_PASSAGES, texts=2, tokens=range(2000, 2001)),
        },
        contenders={
            "lorabay, 16 bits": Lorabay("--dtype bfloat16"),
            "sentence-transformers": SentenceTransformers(only=["base", "2,000 tokens"]),
            "lorabay, float32": Lorabay(),
        },
    ),
    Benchmark(
        "mpnet",
        MPNET,
        workloads={"base": _PASSAGES, "8 adapters": partial(_PASSAGES, adapters=Adapters(8))},
        contenders={
            "lorabay, 16 bits": Lorabay("--dtype bfloat16"),
            "sentence-transformers": SentenceTransformers(only=["base"]),
        },
    ),
    Benchmark(
        "judges",
        SMOL,
        workloads={
            name: partial(
                measures.judges,
                load=Load(Adapters(8), 8, concurrency=8, prompt_tokens=2000, output_tokens=4),
                question_tokens=8,
                as_aloras=name == "aLoRA",
            )
            for name in ("aLoRA", "plain")
        },
    ),
    Benchmark(
        "images",
        SMOLVLM,
        workloads={"first token": partial(measures.image_first_token, width=640, height=480)},
        once={"repeats": partial(measures.image, width=640, height=480)},
        contenders={
            "lorabay": Lorabay(),
            "transformers": VisionTransformers(only=["first token"]),
            "lorabay, 512 pixels": Lorabay(
                '--mm-processor-kwargs {"size":{"longest_edge":512}}', only=["first token"]
            ),
        },
    ),
    _speculation("editing", Task(speculation.editing)),
    _speculation("JSON", Task(speculation.orders, earlier_requests=50)),
    _speculation("chat", Task(speculation.open_chat, 4, temperature=1, max_tokens=64)),
    Benchmark(
        "scaling",
        SMOL,
        workloads={
            name: partial(measures.peak_memory, load=replace(load, output_tokens=8))
            for name, load in {
                "usual": Load(Adapters(32), requests=16, concurrency=16),
                "10x prompt": Load(Adapters(32), requests=16, concurrency=16, prompt_tokens=1280),
                "10x queue": Load(Adapters(32), requests=160, concurrency=160),
                "10x adapters": Load(Adapters(320), requests=16, concurrency=16),
            }.items()
        },
    ),
    Benchmark(
        "zipf",
        SMOL,
        workloads={
            "1,000 adapters": partial(
                loads.zipf, load=Load(Adapters(1000), requests=96, concurrency=16), num_resident=32
            )
        },
        contenders={"lorabay": Lorabay("--adapter-host-memory 14GB")},
    ),
    Benchmark(
        "many-adapters",
        SMOL,
        once={
            f"up to {first + 250}": partial(
                measures.adapter_churn,
                load=Load(Adapters(2000), 500, concurrency=16, prompt_tokens=16, output_tokens=4),
                first=first,
                recent=200,
            )
            for first in range(0, 2000, 250)
        },
        contenders={
            "lorabay": Lorabay(
                "--device-memory 2GB --adapter-memory-fraction 0.325 --adapter-host-memory 1GB "
                "--adapter-disk-cache 1GB --max-batch-total-tokens 8192"
            )
        },
    ),
    Benchmark(
        "idle",
        TINY_LLAMA,  # so that the router's share shows
        workloads={"step": partial(measures.router_step, steps=4000)},
        once={"start": measures.start_time, "crash": measures.crash_recovery},
        contenders={
            f"{names:,} names": Lorabay(
                prepare=partial(measures.write_catalog, adapters=_RANK_1, names=names)
            )
            for names in (10, 1_000, 10_000, 100_000)
        },
    ),
    Benchmark(
        "idle",
        TINY_LLAMA,
        once={
            "alone": partial(measures.request_latency, listing_clients=0),
            "beside 4 listings": partial(measures.request_latency, listing_clients=4),
        },
        contenders={
            "10,000 unloaded names": Lorabay(
                prepare=partial(measures.write_unloaded_names, adapters=_RANK_1, names=10_000)
            )
        },
    ),
    _cold_load(8, torch.float32),
    _cold_load(256, torch.float32),
    _cold_load(512, torch.bfloat16),
    Benchmark(
        "push",
        SMOL,
        workloads={
            "directory": partial(measures.push, adapters=_RANK_16, is_live_model=False, pushes=5),
            "live model": partial(measures.push, adapters=_RANK_16, is_live_model=True, pushes=5),
        },
        contenders={"lorabay": Lorabay(prepare=measures.use_registry)},
    ),
    Benchmark(
        "prefix",
        SMOL,
        workloads={"prefix": partial(measures.prefix_cache, adapters=_RANK_16, prefix_tokens=1000)},
    ),
    Benchmark(
        "scoring",
        SMOL,
        workloads={
            name: partial(loads.choices, context_tokens=400, concurrency=concurrency)
            for name, concurrency in {"one request": None, "concurrent": 4, "successive": 1}.items()
        },
    ),
    Benchmark(
        "stall",
        RandomModel(LLAMA_8B),
        # One request streams while the other's prompt is computed.
        once={"two prompts": Load(None, 2, concurrency=2, prompt_tokens=1000, fields=STREAMED)},
        contenders={"lorabay": Lorabay("--quantize int4")},
    ),
    Benchmark("startup", SMOL, {"start": partial(measures.restart_and_idle, idle_seconds=10)}),
    Benchmark(
        "startup",
        RandomModel(LLAMA_1B),
        workloads={"second start": measures.second_start},
        contenders={"tiny": Lorabay(model=TINY_LLAMA), "1B, int4": Lorabay("--quantize int4")},
    ),
    *FAIRNESS_TABLE,
    *GPU_TABLE,
]
