"""Lists the benchmarks that run the whole server on a GPU.

Within each, the figures that matter most come first, as a stage's time limit may cut it short.
"""

from dataclasses import replace
from functools import partial

from benchmarks import accuracy, loads, measures
from benchmarks.configs import ATTENTION, LLAMA_1B, LLAMA_8B, MOE_30B
from benchmarks.contenders import Lorabay
from benchmarks.loads import STREAMED, Load
from benchmarks.models import Adapters, RandomModel
from benchmarks.peers import Peft
from benchmarks.runner import Benchmark, Workload

_ADAPTERS = Adapters(32, ranks=[16, 16], alpha=16)
_CATALOG = Adapters(2000, [8, 16, 8, 32, 64], config={"target_modules": ["q_proj", "v_proj"]})
_UNIFORM = Load(None, requests=64, concurrency=64, prompt_tokens=512, output_tokens=128)
_MIXED = replace(_UNIFORM, requests=128, mixed=True)
_SINGLE = replace(_UNIFORM, requests=1, fields=STREAMED)
_CROWD = Load(None, requests=512, concurrency=512, prompt_tokens=64, output_tokens=64)
_WAVES = replace(_UNIFORM, adapters=_CATALOG, requests=128)
_GRAMMAR = {"structured_outputs": {"regex": "( word[0-9]+){1000}"}}  # it outlasts its request
# Two servers fit on the card, and 64 adapters do not fit in the pool of either.
_SHARING_THE_CARD = "--gpu-memory-utilization 0.4 --max-active-adapters 40"
_8B = RandomModel(LLAMA_8B, tokenizer=None)


def _uniform(adapters: Adapters) -> dict[str, Workload]:
    return {
        "uniform: base": _UNIFORM,
        "uniform: 8": replace(_UNIFORM, adapters=replace(adapters, count=8)),
        "uniform: 32": replace(_UNIFORM, adapters=adapters),
    }


def _agreement(adapters: Adapters) -> dict[str, Workload]:
    load = replace(_MIXED, adapters=adapters)
    return {"agreement": partial(accuracy.peft_agreement, load=load, checked_requests=8)}


def _dense(name: str, model: RandomModel) -> Benchmark:
    one_adapter = replace(_ADAPTERS, count=1)
    return Benchmark(
        name,
        model,
        workloads=_uniform(_ADAPTERS),
        once={
            "start": measures.start_time,
            "512 at once: base": _CROWD,
            "512 at once: 32": replace(_CROWD, adapters=_ADAPTERS),
            "grammar: none": _UNIFORM,
            "grammar: one request": replace(_UNIFORM, first_fields=_GRAMMAR),
            "single: base": _SINGLE,
            "single: 1": replace(_SINGLE, adapters=one_adapter),
            "streamed: base": replace(_MIXED, fields=STREAMED),
            "streamed: 32": replace(_MIXED, adapters=_ADAPTERS, fields=STREAMED),
            "load from disk": partial(measures.cold_load, adapters=one_adapter),
            "load from host": partial(
                measures.host_to_pool, adapters=replace(_ADAPTERS, count=64), prompt_tokens=512
            ),
            "soak": partial(
                loads.soak, load=replace(_MIXED, adapters=replace(_ADAPTERS, count=64)), seconds=60
            ),
            **_agreement(_ADAPTERS),
        },
        contenders={"lorabay": Lorabay(_SHARING_THE_CARD)},
        roofline=True,
        device="cuda",
    )


def _traffic(name: str, model: RandomModel, flags: str, adapters: Adapters) -> Benchmark:
    mixed = replace(_MIXED, adapters=adapters)
    return Benchmark(
        name,
        model,
        workloads=_uniform(adapters),
        once={
            "start": measures.start_time,
            "single: base": _SINGLE,
            "mixed: base": _MIXED,
            "mixed: 32": mixed,
            "arrivals: base": partial(loads.arrivals, load=_MIXED, utilization=0.6),
            "arrivals: 32": partial(loads.arrivals, load=mixed, utilization=0.6),
            **_agreement(adapters),
        },
        contenders={"lorabay": Lorabay(flags)},
        device="cuda",
    )


GPU_TABLE = [
    _dense("gpu-dense", _8B),
    _dense("gpu-small", RandomModel(LLAMA_1B | {"max_position_embeddings": 8192}, tokenizer=None)),
    _traffic("gpu-4-bit", replace(_8B, quantization="gptq"), _SHARING_THE_CARD, _ADAPTERS),
    Benchmark(
        "gpu-fp8",
        _8B,
        workloads={"base": _UNIFORM},
        once={"single": _SINGLE},
        contenders={
            "lorabay": Lorabay(f"--quantize fp8 {_SHARING_THE_CARD}"),
            "scaled-mm": Lorabay(f"--quantize fp8 {_SHARING_THE_CARD}", candidate="scaled-mm"),
        },
        device="cuda",
    ),
    _traffic(
        "gpu-experts",
        RandomModel(MOE_30B, tokenizer=None),
        "--adapter-memory-fraction 0.02",
        replace(_ADAPTERS, config=ATTENTION),
    ),
    Benchmark(
        "gpu-catalog",
        _8B,
        workloads={
            "same 5": partial(loads.adapter_waves, load=_WAVES, per_wave=5, are_new=False),
            "5 of 2,000": partial(loads.adapter_waves, load=_WAVES, per_wave=5, are_new=True),
        },
        contenders={"lorabay": Lorabay("--device-memory 30GiB --adapter-host-memory 48GB")},
        device="cuda",
    ),
    Benchmark(
        "gpu-peft",
        _8B,
        workloads=_uniform(_ADAPTERS),
        contenders={
            "lorabay": Lorabay(_SHARING_THE_CARD),
            "PEFT": Peft(8, only=list(_uniform(_ADAPTERS)), max_rounds=1),
        },
        device="cuda",
    ),
]
