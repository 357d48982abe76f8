"""Compares the base model that an adapter's config names with the one that is served.

Most adapters name a local path or a quantised twin of their base model, so only a name that is
clearly another model's is refused."""

import re
import reprlib

from loguru import logger

from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError

_MAX_NAME = 255
_HUB_CACHE = re.compile(r"/snapshots/[^/]*$")
_SIZE = re.compile(r"(\d+x|[ae])?\d+[bm]\d?")  # 8b, 135m, 8x7b, a3b, 1b7
_FORMAT = re.compile(
    r"unsloth|bnb|awq|gptq|gguf|ggml|mlx|hf|exl\d|hqq|aqlm|autoround|qat|sharded|(un)?quanti[sz]ed"
    r"|\d+bits?|(int|nf|bf|fp|mxfp|nvfp)\d+|w\d+a\d+|i?q\d|f16|f32|ud|i1"
)
_FOUR_BITS = re.compile(r"4-?bit|[nf][fp]4|int4|w4a|gptq(?!.*(int8|8-?bit))|awq", re.IGNORECASE)
_repr = reprlib.Repr()
_repr.maxstring = _MAX_NAME


def are_other_models(first: str, second: str) -> bool:
    """Returns whether both names state a model size, and neither contains the other."""
    names = [_name_words(first), _name_words(second)]
    if not all(any(map(_SIZE.fullmatch, words)) for words in names):
        return False
    shorter, longer = sorted(map("".join, names), key=len)
    return shorter not in longer


def check(trained_on: str, served: str) -> None:
    """Refuses an adapter that was clearly trained on another model."""
    if are_other_models(trained_on, served):
        message = (
            f"its base_model_name_or_path is {_repr.repr(trained_on)}, which is another model "
            f"than {_repr.repr(served)}"
        )
        refuse(Check.BASE_MODEL, AdapterError, message)


def warn_of_difference(adapter_id: str, trained_on: str, served: str, quantization: str) -> None:
    """Logs that an adapter which is served names its base model differently."""
    if trained_on not in ("", served):
        hint = _quantization_hint(trained_on[-_MAX_NAME:], served, quantization)
        logger.warning(
            "Adapter {!r} names {} as its base model{}", adapter_id, _repr.repr(trained_on), hint
        )


def _name_words(name: str) -> list[str]:
    """Splits a Hub id or a path into words, without its owner and its weight format."""
    path = _HUB_CACHE.sub("", name[-4 * _MAX_NAME :].replace("\\", "/").rstrip("/"))
    last = path.rpartition("/")[2].rpartition("--")[2]
    words: list[str] = []
    for word in re.findall(r"[a-z0-9]+", last.lower()):
        if not _FORMAT.fullmatch(word):
            words.append(word)
        elif any(map(_SIZE.fullmatch, words)):
            break  # the rest describes the format too, as in -FP8-dynamic or -Q4_K_M
    return words


def _quantization_hint(trained_on: str, served: str, quantization: str) -> str:
    """Explains how a 4-bit base model in training differs from the served one, if it had one."""
    if not _FOUR_BITS.search(trained_on):
        return ""
    weights = f"{quantization or 'unquantised'} weights"
    is_nf4 = re.search("bnb|nf4", trained_on, re.IGNORECASE)
    if is_nf4 and quantization.startswith("nf4"):
        flag = f"--quantize {quantization}"
        return f", a 4-bit one, which may leave other layers unquantised than {flag} does"
    return (
        f", a 4-bit one, and is served on the {weights} of {served!r}. Its answers may "
        f"differ unless you serve that model{', or use --quantize nf4' if is_nf4 else ''}"
    )
