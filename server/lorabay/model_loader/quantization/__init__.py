"""Reads quantised checkpoints, and quantises floating-point ones for `--quantize`."""

from collections.abc import Callable

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.model_loader.quantization import auto_round
from lorabay.model_loader.quantization.base import Quantization, refuse
from lorabay.model_loader.quantization.bitsandbytes import BitsAndBytes
from lorabay.model_loader.quantization.compressed_tensors import (
    CompressedTensors,
    read_compressed_tensors,
)
from lorabay.model_loader.quantization.floats import Fp8, Mxfp4
from lorabay.model_loader.quantization.gguf import GGUFQuantization
from lorabay.model_loader.quantization.gptq import Awq, Gptq
from lorabay.model_loader.quantization.online import SCHEMES
from lorabay.utils.errors import StartupError

# Maps `quant_method` to the config's reader, which returns `None` if it quantises no weight.
_METHODS: dict[str, Callable[[ConfigDict], Quantization | None]] = {
    **{method.name: method for method in (BitsAndBytes, Gptq, Awq, Fp8, Mxfp4, GGUFQuantization)},
    auto_round.NAME: auto_round.read_auto_round,
    CompressedTensors.name: read_compressed_tensors,
}
# These values of `--quantize` also name a checkpoint's format. On a floating-point checkpoint,
# LoRAX's plain `bitsandbytes` means 8 bits.
_METHOD_BY_FLAG = {"nf4": "bitsandbytes", "bitsandbytes-fp4": "bitsandbytes"}
_SCHEMES = SCHEMES | {"bitsandbytes": SCHEMES["int8"]}


def read_quantization(config_dict: ConfigDict, flag: str | None = None) -> Quantization:
    """Returns the quantisation that a model's config, or else the `--quantize` flag, asks for."""
    method, saved = _read_checkpoint_format(config_dict)
    if flag and _METHOD_BY_FLAG.get(flag, flag) == method:
        flag = None
    if saved and flag:
        raise StartupError(
            f"the model is already quantised with {saved.name}, and needs no --quantize {flag}"
        )
    if flag and flag not in _SCHEMES:
        raise StartupError(
            f"--quantize {flag} names a format, and the model's config.json has no "
            f"quantization_config; an unquantised model can be converted to {', '.join(SCHEMES)}"
        )
    return saved or (_SCHEMES[flag] if flag else Quantization())


def _read_checkpoint_format(config_dict: ConfigDict) -> tuple[str | None, Quantization | None]:
    """Returns the checkpoint's `quant_method`, and the format of its weights."""
    for level in (config_dict, config_dict.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if config := level.get(key):
                return _read_method(key, config if isinstance(config, dict) else {})
    return None, None


def _read_method(key: str, config: ConfigDict) -> tuple[str, Quantization | None]:
    default_method = "bitsandbytes" if "load_in_4bit" in config else "an unnamed method"
    method = str(config.get("quant_method", default_method))
    if method not in _METHODS:
        raise refuse(f"{method} in the model's {key}", f"only {', '.join(_METHODS)} are")
    try:
        return method, _METHODS[method](config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the model's {key} is malformed: {error!r}") from error
