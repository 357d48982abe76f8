"""Quantised weights: the formats of checkpoints, and those that `--quantize` makes."""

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
from lorabay.model_loader.quantization.gptq import Awq, Gptq
from lorabay.model_loader.quantization.online import SCHEMES
from lorabay.utils.errors import StartupError

# By `quant_method`. Each checks the config, and gives `None` if it leaves all weights as they are.
_METHODS: dict[str, Callable[[ConfigDict], Quantization | None]] = {
    **{kind.name: kind for kind in (BitsAndBytes, Gptq, Awq, Fp8, Mxfp4)},
    auto_round.NAME: auto_round.read_auto_round,
    CompressedTensors.name: read_compressed_tensors,
}
# Values of `--quantize` that name a format. LoRAX's plain `bitsandbytes` otherwise has 8 bits.
_FORMATS = {"nf4": "bitsandbytes", "bitsandbytes-fp4": "bitsandbytes"}
_SCHEMES = SCHEMES | {"bitsandbytes": SCHEMES["int8"]}


def read_quantization(fields: ConfigDict, flag: str | None = None) -> Quantization:
    """From a model's config, and `--quantize`."""
    method, saved = _saved(fields)
    if flag and _FORMATS.get(flag, flag) == method:
        flag = None
    if saved and flag:
        raise StartupError(
            f"the model is already quantised with {saved.name}, and needs no --quantize {flag}"
        )
    if flag and flag not in _SCHEMES:
        raise StartupError(
            f"--quantize {flag} names a format, and the model's config.json has no "
            f"quantization_config; as it loads, a model can become {', '.join(SCHEMES)}"
        )
    return saved or (_SCHEMES[flag] if flag else Quantization())


def _saved(fields: ConfigDict) -> tuple[str | None, Quantization | None]:
    """The checkpoint's `quant_method`, and the format of its weights."""
    for level in (fields, fields.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if config := level.get(key):
                config = config if isinstance(config, dict) else {}
                unnamed = "bitsandbytes" if "load_in_4bit" in config else "an unnamed method"
                if (method := str(config.get("quant_method", unnamed))) not in _METHODS:
                    raise refuse(
                        f"{method} in the model's {key}", f"only {', '.join(_METHODS)} are"
                    )
                try:
                    return method, _METHODS[method](config)
                except (AttributeError, KeyError, TypeError, ValueError) as error:
                    raise StartupError(f"the model's {key} is malformed: {error!r}") from error
    return None, None
