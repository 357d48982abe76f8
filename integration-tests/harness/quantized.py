"""Quantised copies of a model, written by the library that defines each format.

A writer takes the original's directory and a new one. It returns the weights as that library reads
them back, by the names that they have in the original's files."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoRoundConfig,
    BitsAndBytesConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from harness.adapters import edit_tensors
from harness.models import edit_json

WEIGHTS = "model.safetensors"
# Groups of 32 divide them. Those of 64 do not, nor do two shards' halves.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}


class QuantizedModel(NamedTuple):
    """The directories of a quantised checkpoint, and of the same weights dequantised."""

    quantized: Path
    dequantized: Path


def quantize(write, source, directory):
    """Quantises the model in `source` with the writer, and returns a `QuantizedModel`."""
    quantized = Path(directory, "quantized")
    dequantized = shutil.copytree(source, Path(directory, "dequantized"))
    weights = write(source, quantized)
    for path in (*source.glob("tokenizer*"), *source.glob("chat_template*")):
        shutil.copy(path, quantized)
    with edit_tensors(dequantized, WEIGHTS) as tensors:
        assert weights and weights.keys() <= tensors.keys()
        assert any(not tensors[name].equal(weight) for name, weight in weights.items())
        tensors |= {name: weight.float().contiguous() for name, weight in weights.items()}
    return QuantizedModel(quantized, dequantized)


def prepared_or_quantize(name, source, directory):
    """Returns a tiny Llama of `SIZES` in one of the `FORMATS`. `source` must be such a model.

    The GPU bundle has them ready, since it lacks the libraries that write them."""
    if prepared := os.environ.get("PREPARED_CHECKPOINTS"):
        return QuantizedModel(*(Path(prepared, name, part) for part in QuantizedModel._fields))
    return quantize(FORMATS[name], source, directory)


def _load(directory, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=dtype, device_map="cpu", **options)


def bitsandbytes(source, target, dtype=torch.float32, **options):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    _load(source, dtype, quantization_config=config).save_pretrained(target)
    weights = {name: tensor.to(dtype) for name, tensor in load_file(source / WEIGHTS).items()}
    for name, layer in _load(target, dtype).named_modules():
        if isinstance(layer, Linear4bit):
            weights[f"{name}.weight"] = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weights


def compressed_tensors(source, target, preset, **changes):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = _load(source)
    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    args = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    scheme.weights = args
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    layers = {n: layer for n, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        weight = layer.weight.data
        per_tensor = {}
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        height, width = args.block_structure or (len(weight) // rows, weight.shape[1] // columns)
        padding = 0, columns * width - weight.shape[1], 0, rows * height - len(weight)
        tiles = torch.nn.functional.pad(weight, padding).view(rows, height, columns, width)
        if hasattr(layer, "weight_global_scale"):
            per_tensor["global_scale"] = generate_gparam(weight.min(), weight.max())
            layer.weight_global_scale.data.copy_(per_tensor["global_scale"])
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, **per_tensor)
        layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    saved = _load(target, quantization_config=CompressedTensorsConfig(dequantize=True))
    return {f"{name}.weight": saved.get_submodule(name).weight.data for name in layers}


def auto_round(source, target, format, bits=4, sym=True, act_order=False):
    """Writes GPTQ or AWQ. AutoRound has no act-order, so that is made by shuffling `g_idx`."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    options = {"bits": bits, "sym": sym, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
    out = f"{target}-out"
    AutoRound(str(source), **options).quantize_and_save(out, format=format)
    shutil.move(next(Path(out).rglob("config.json")).parent, target)
    with edit_tensors(target, WEIGHTS) as tensors:
        names = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]
        weights = {key: tensor for key, tensor in tensors.items() if key.endswith(".weight")}
        for name in names:
            packed = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")}
            if format == "auto_awq":
                weights[f"{name}.weight"] = dequantize_gemm(*packed.values(), bits, 32).T
                continue
            g_idx = tensors[f"{name}.g_idx"]
            inputs = len(g_idx)
            pieces = []
            if act_order:
                g_idx.copy_(g_idx[torch.randperm(inputs)])
            # Its layer drops the outputs beyond its number of inputs, so it gets 32 at a time.
            for piece in range(packed["scales"].shape[1] // 32):
                layer = QuantLinear(bits, 32, inputs, 32, bias=False, g_idx=True)
                widths = {key: bits if key == "qzeros" else 32 for key in packed}
                state = {key: packed[key].split(widths[key], dim=1)[piece] for key in packed}
                layer.load_state_dict(state | {"g_idx": g_idx})
                pieces.append(layer(torch.eye(inputs)).T)
            weights[f"{name}.weight"] = torch.cat(pieces)
    return weights


@torch.compiler.set_stance("force_eager")  # or AutoRound compiles for a minute
def auto_round_native(source, target, **options):
    """Writes AutoRound's native format, and reads it back through AutoRound's layers."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    format = options.pop("format", "auto_round")
    options |= {"bits": 4, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
    options["disable_model_free"] = True  # which starts further processes
    out = f"{target}-out"
    AutoRound(str(source), **options).quantize_and_save(out, format=format)
    shutil.move(next(Path(out).rglob("config.json")).parent, target)
    if "awq" in format:  # for which it has no layer that runs on a CPU
        saved = load_file(target / WEIGHTS)
        names = [key.removesuffix(".qweight") for key in saved if key.endswith(".qweight")]
        parts = {n: [saved[f"{n}.{key}"] for key in ("qweight", "qzeros", "scales")] for n in names}
        return {f"{name}.weight": dequantize_gemm(*parts[name], 4, 32).T.float() for name in names}
    model = _load(target, quantization_config=AutoRoundConfig(backend="torch"))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    stored = load_file(source / WEIGHTS)
    return {
        f"{name}.weight": layer(torch.eye(stored[f"{name}.weight"].shape[1])).T
        for name, layer in layers.items()
    }


def _convert_manually(source, target, config, load_config, convert):
    """Converts the tensors here, as transformers writes these formats only on a GPU."""
    shutil.copytree(source, target)
    with edit_tensors(target, WEIGHTS) as tensors:
        for name in list(tensors):
            if converted := convert(name, tensors[name]):
                del tensors[name]
                tensors |= converted
    edit_json(target / "config.json", quantization_config=config)
    model = _load(target, quantization_config=load_config)
    read_back = Path(f"{target}-read")
    model.save_pretrained(read_back)
    return load_file(read_back / WEIGHTS)


def block_fp8(source, target, size=32):
    def convert(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        tiles = weight.unflatten(1, (-1, size)).unflatten(0, (-1, size))
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        codes = (tiles / scales).to(torch.float8_e4m3fn).view_as(weight)
        return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}

    config = {"quant_method": "fp8", "weight_block_size": [size, size]}
    return _convert_manually(source, target, config, FineGrainedFP8Config(dequantize=True), convert)


def mxfp4(source, target):
    def convert(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    config = {"quant_method": "mxfp4"}
    return _convert_manually(source, target, config, Mxfp4Config(dequantize=True), convert)


QLORA = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# As Unsloth's dynamic checkpoints: in bfloat16, with some layers left as they are.
UNSLOTH = {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp", "k_proj"]}
FORMATS = {
    "nf4": partial(bitsandbytes, **QLORA),
    "fp4": partial(bitsandbytes, bnb_4bit_quant_type="fp4"),
    "unsloth": partial(bitsandbytes, dtype=torch.bfloat16, **QLORA, **UNSLOTH),
    "gptq": partial(auto_round, format="auto_gptq"),
    "gptq-act-order": partial(auto_round, format="auto_gptq", sym=False, act_order=True),
    "gptq-8-bit": partial(auto_round, format="auto_gptq", bits=8),
    "awq": partial(auto_round, format="auto_awq", sym=False),
    "w4a16": partial(compressed_tensors, preset="W4A16", group_size=32),
    "w4a16-asymmetric": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "w8a16": partial(compressed_tensors, preset="W8A16", group_size=32),
    "w8a8": partial(compressed_tensors, preset="W8A8"),
    "fp8-by-tensor": partial(compressed_tensors, preset="FP8"),
    "fp8-by-output": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "fp8-by-block": partial(compressed_tensors, preset="FP8_BLOCK", block_structure=[64, 64]),
    "nvfp4": partial(compressed_tensors, preset="NVFP4"),
    "block-fp8": block_fp8,
}
