"""Describes the models and adapters of the benchmarks, and writes them to disk."""

import json
import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from harness.adapters import adapt, edit_config, edit_tensors, make_adapter
from harness.models import (
    CHAT_TEMPLATE,
    MINILM,
    MODERNBERT,
    MPNET,
    SMOL,
    SMOLVLM,
    edit_json,
    real_model,
    tiny_model,
)

MIXED_RANKS = (8, 16, 8, 32, 16, 8, 16, 64)
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TINY_LLAMA = "the tests' tiny Llama"

_MAX_INTERPRETED_SIZE = 3  # of requests, tokens and adapters, since each token takes so long
_STD = 0.02
# With so few layers and tokens, an adapter that is like the weights often changes no greedy token.
_TINY_ADAPTER_STD = 0.07
_GPTQ_GROUP_SIZE = 128
_GPTQ_STEP = _STD / 2.5
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": _GPTQ_GROUP_SIZE}
_QUANTIZATION_CONFIGS = {
    "gptq": _GPTQ,
    "gptq-act-order": _GPTQ | {"desc_act": True},
    "nvfp4": {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"all": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}},
    },
}
# With --tiny, these replace the sizes that a random model's config sets.
_TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 8,
}


@dataclass(frozen=True)
class RandomModel:
    """Describes a model with random bfloat16 weights, whose projections may be quantised."""

    config: Mapping[str, Any]
    quantization: Literal["gptq", "gptq-act-order", "nvfp4"] | None = None
    # The model on the Hub whose tokenizer it takes. `None` makes one up, which works offline.
    tokenizer: str | None = SMOL


Model = str | RandomModel


@dataclass(frozen=True)
class Adapters:
    """Describes random adapters, whose ranks repeat `ranks`.

    Those past the first `len(ranks)` are hard links to the same weights, which spares the disk.
    Each has a different alpha, so a server stores and reads each separately.
    """

    count: int
    ranks: Sequence[int] = MIXED_RANKS
    alpha: float = 8
    # Further fields of `LoraConfig`. By default every linear layer is a target module.
    config: Mapping[str, Any] = field(default_factory=dict)
    # These two apply on a model from the Hub. A random model's adapters are like its weights.
    std: float = _STD
    dtype: torch.dtype = torch.float32


@dataclass
class Setup:
    """Holds the files and the state that the contenders of one benchmark share."""

    model: Model
    directory: Path
    is_tiny: bool
    device: str
    is_interpreted: bool = False  # whether Triton's interpreter stands in for a GPU
    threads: int = 1  # that lorabay uses, and that its peers then get
    shared: dict[Any, Any] = field(default_factory=dict)

    def size(self, full: int, tiny: int) -> int:
        """Returns `full`, or with --tiny at most `tiny`."""
        if self.is_interpreted:
            tiny = min(tiny, _MAX_INTERPRETED_SIZE)
        return min(full, tiny) if self.is_tiny else full

    @property
    def uses_triton(self) -> bool:
        return self.device == "cuda" or self.is_interpreted

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.model_path())

    def random_tokens(self, count: int) -> list[int]:
        return random.choices(range(len(self.tokenizer)), k=count)

    def model_path(self, model: Model | None = None) -> Path:
        """Downloads or writes a model, by default the benchmark's, and returns its directory."""
        model = model or self.model
        directory = self.directory / _digest(model)
        if directory.exists():
            return directory
        if isinstance(model, RandomModel):
            _write_model(_shrink(model, self.is_interpreted) if self.is_tiny else model, directory)
        elif model == TINY_LLAMA or (self.is_tiny and model == SMOL):
            tiny_model(directory)
        elif self.is_tiny and model == SMOLVLM:
            shutil.copytree(real_model(model), directory)
            edit_json(directory / "preprocessor_config.json", do_image_splitting=False)
        else:
            return Path(real_model(model))
        return directory

    def adapter_paths(self, adapters: Adapters) -> list[Path]:
        """Writes the adapters that are missing. Sets that differ only in count share files."""
        parent = self.directory / _digest(self.model, replace(adapters, count=0))
        paths = [parent / f"a{index}" for index in range(self.size(adapters.count, tiny=6))]
        num_originals = self.size(len(adapters.ranks), tiny=2)
        for index, path in enumerate(paths):
            if path.exists():
                continue
            original = index % num_originals
            if index == original:
                self._write_adapter(adapters, adapters.ranks[index], path)
            else:
                link_adapter(paths[original], path)
            alpha = adapters.alpha + original / num_originals + index // num_originals / 1e4
            edit_config(path, lora_alpha=alpha)
        return paths

    def load_in_transformers(self) -> Any:
        """Loads the model in bfloat16 on the benchmark's device. It dequantises GPTQ."""
        path = self.model_path()
        options = {"dtype": torch.bfloat16}
        config = AutoConfig.from_pretrained(path)
        if not hasattr(config, "quantization_config"):
            return AutoModelForCausalLM.from_pretrained(
                path,
                device_map=self.device,
                use_kernels=False,  # on a GPU it would download them from the Hub
                **options,
            )
        del config.quantization_config
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, **options)
        for file in path.glob("model-*.safetensors"):
            model.load_state_dict(_dequantize_gptq(load_file(file, self.device)), strict=False)
        return model.eval()

    def _write_adapter(self, adapters: Adapters, rank: int, path: Path) -> None:
        model = self.model_path()
        config = {"r": rank, "target_modules": "all-linear", **adapters.config}
        if isinstance(self.model, RandomModel):
            base = _model_without_weights(AutoConfig.from_pretrained(model))
            adapted = get_peft_model(base, LoraConfig(**config))
            adapted.peft_config["default"].save_pretrained(str(path))
            empty = get_peft_model_state_dict(adapted, save_embedding_layers=False)
            std = _TINY_ADAPTER_STD if self.is_tiny else _STD
            tensors = {key: _normal(tensor.shape, std) for key, tensor in empty.items()}
            save_file(tensors, path / ADAPTER_WEIGHTS)
        elif self.model in (MINILM, MODERNBERT, MPNET):
            base = AutoModel.from_pretrained(model)
            adapt(base, path, adapters.std, task_type="FEATURE_EXTRACTION", **config)
        else:
            make_adapter(model, path, strength=adapters.std, **config)
            with edit_tensors(path) as tensors:
                tensors.update({key: tensor.to(adapters.dtype) for key, tensor in tensors.items()})


def link_adapter(original: Path, copy: Path) -> Path:
    """Copies an adapter's config, and makes a hard link to its weights."""
    copy.mkdir()
    shutil.copy(original / "adapter_config.json", copy)
    (copy / ADAPTER_WEIGHTS).hardlink_to(original / ADAPTER_WEIGHTS)
    return copy


def adapter_rank(adapter: Path) -> int:
    return int(json.loads((adapter / "adapter_config.json").read_text())["r"])


def _digest(*descriptions: object) -> str:
    return sha256(repr(descriptions).encode()).hexdigest()[:12]


def _shrink(model: RandomModel, is_interpreted: bool) -> RandomModel:
    config: dict[str, Any] = {
        name: _TINY_SIZES.get(name, value) for name, value in model.config.items()
    }
    if is_interpreted:
        config["num_hidden_layers"] = 1
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: config["num_hidden_layers"]]
    return replace(model, config=config, tokenizer=None)


def _write_model(model: RandomModel, directory: Path) -> None:
    """Writes a file for each weight, so the whole model is never in memory."""
    config = AutoConfig.for_model(**model.config, dtype=torch.bfloat16)
    empty = _model_without_weights(config)
    config.architectures = [type(empty).__name__]
    if model.quantization:
        config.quantization_config = _QUANTIZATION_CONFIGS[model.quantization]
    config.save_pretrained(directory)
    if model.tokenizer:
        for file in real_model(model.tokenizer).glob("tokenizer*"):
            shutil.copy(file, directory)
    else:
        _made_up_tokenizer(config.vocab_size).save_pretrained(directory)

    samples: dict[torch.Size, Tensor] = {}
    weight_map: dict[str, str] = {}
    for index, (name, parameter) in enumerate(empty.named_parameters()):
        shape = parameter.shape
        if shape not in samples:
            samples[shape] = _normal(shape) if len(shape) > 1 else torch.ones(shape).bfloat16()
        # Rotating a sample is far faster than drawing billions of numbers.
        weight = samples[shape].roll(random.Random(name).randrange(shape.numel()))
        tensors = {name: weight}
        if model.quantization and name.endswith("_proj.weight"):
            parts = _quantize(weight, model.quantization)
            tensors = {name.removesuffix("weight") + key: part for key, part in parts.items()}
        file_name = f"model-{index:05}.safetensors"
        save_file(tensors, directory / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
    index_file = directory / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _made_up_tokenizer(vocab_size: int) -> Any:
    """Returns a byte-level tokenizer in which every id has a text."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġword{index}" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def _quantize(weight: Tensor, quantization: str) -> dict[str, Tensor]:
    """Returns random tensors that stand for a weight in a quantised checkpoint."""
    outputs, inputs = weight.shape
    codes = (weight / _GPTQ_STEP).round().clamp(-7, 7).add(8).byte()
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    if quantization == "nvfp4":
        return {
            "weight_packed": packed,
            "weight_scale": (1 + torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([4 / _STD]),
        }
    num_groups = inputs // _GPTQ_GROUP_SIZE
    order = torch.arange(inputs)
    zeros = torch.full((num_groups, outputs // 2), 0x77, dtype=torch.uint8)  # 8, stored as 7
    if quantization == "gptq-act-order":
        # As in a real checkpoint, projections of the same input have the same order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        zeros = torch.randint_like(zeros, 256) & 0x11 | 0x66
    return {
        "qweight": packed.view(torch.int32).T.contiguous(),
        "qzeros": zeros.view(torch.int32),
        "scales": ((0.9 + torch.rand(num_groups, outputs) / 5) * _GPTQ_STEP).half(),
        "g_idx": order.int() // _GPTQ_GROUP_SIZE,
    }


def _dequantize_gptq(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Unpacks one file of a "gptq" checkpoint, in which every zero point is 8."""
    module = next(iter(tensors)).rpartition(".")[0]
    if f"{module}.qweight" not in tensors:
        return tensors
    packed = tensors[f"{module}.qweight"].T.contiguous().view(torch.uint8)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
    scales = tensors[f"{module}.scales"][tensors[f"{module}.g_idx"]].T
    return {f"{module}.weight": (codes.float() - 8) * scales}


def _model_without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _normal(shape: Sequence[int], std: float = _STD) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)
