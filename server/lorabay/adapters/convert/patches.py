"""Fits a saved adapter to the base model: every form that PEFT saves becomes a `Patch`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorabay.adapters.convert.experts import gather
from lorabay.adapters.convert.pissa import subtract
from lorabay.adapters.convert.tasks import read_task
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.peft_adapter import LoraWeights, PeftAdapter, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.pooling.task import Task
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG

_COMPARED_ROWS = 4096  # at a time, so that the comparison takes little memory


@dataclass(frozen=True)
class LoraBias:
    """The two parts of a patch's bias, which a merge must tell apart."""

    unscaled: Tensor
    beneath: Tensor | None  # the adapter's replacement for the base model's


@dataclass(frozen=True)
class ConvertedAdapter:
    patches: dict[int, Patch]  # by site
    vocab_size: int
    lora_biases: dict[int, LoraBias]
    task: Task | None = None  # unless it is the base model's


def convert_adapter(
    saved: PeftAdapter, target_modules: TargetModules, dtype: torch.dtype
) -> ConvertedAdapter:
    by_name = {site.name: site for site in target_modules}
    modules = {
        n: m for n, m in saved.modules.items() if n in by_name or not target_modules.is_unused(n)
    }
    task, used = read_task(saved, modules, target_modules)
    modules = dict(used)
    task = _without_custom_pooling(task, saved.config)
    # It still serves text. PEFT would count an aLoRA's invocation among the tower's own tokens.
    unfit = (n for n in saved.modules if n not in by_name or saved.config.invocation_tokens)
    if of_tower := list(filter(target_modules.is_in_vision_tower, unfit)):
        task = task.with_info(
            image_refusal=str(AdapterError(f"its changes to {abridge(of_tower)} are not supported"))
        )
    modules = gather(modules, saved.config, target_modules)
    _join_qkv(modules, target_modules)
    if stray := [key for name in modules.keys() - by_name.keys() for key in modules[name].keys]:
        raise AdapterError(f"the base model has no module for {abridge(stray)}")
    tokens, head = target_modules.embed_tokens, target_modules.lm_head
    if target_modules.is_tied:
        _share_tied(modules, tokens.name, head.name)

    size = vocab_size(modules, target_modules)
    patches, lora_biases = {}, {}
    for name, module in modules.items():
        site = by_name[name]
        if saved.config.residual_init:
            module = subtract(module, site, target_modules, saved.config.residual_init)
        module = _as_module_lora(module, site)
        shape = weight_shape(site, target_modules, size)
        patch = _patch(module, site, shape, dtype)
        if module.lora and (bias := add_lora(patch, module.lora, site)):
            lora_biases[site.index] = bias
        if patch.size(WeightFormat(dtype)) or shape != tuple(site.shape):
            if site.refusal:
                raise AdapterError(f"{name} cannot be adapted, since the model {site.refusal}")
            patches[site.index] = patch
    return ConvertedAdapter(
        patches, size, lora_biases, None if task == target_modules.task else task
    )


def add_lora(patch: Patch, lora: LoraWeights, site: TargetModule) -> LoraBias | None:
    patch.a = lora.a.T if site.kind == "embedding" else lora.a
    patch.b, patch.scale = lora.b, lora.scale
    if lora.bias is None:
        return None
    parts = LoraBias(lora.bias, patch.bias)
    beneath = site.bias if patch.bias is None else patch.bias
    patch.bias = lora.scale * lora.bias.float() + (0 if beneath is None else beneath)
    return parts


def _without_custom_pooling(task: Task, config: AdapterConfig) -> Task:
    """Another class of model may attend or pool differently, which its tensors do not show."""
    pools = task.info.HasField("embedder") or task.info.HasField("classifier")
    if not (pools and config.custom_class):
        return task
    message = (
        f"auto_mapping in {ADAPTER_CONFIG} names {config.custom_class[:200]}, so other code than "
        "transformers' computes its embeddings or scores"
    )
    try:
        refuse(Check.CUSTOM_CODE, AdapterError, message)
    except AdapterError as error:
        if not task.info.generates:
            raise
        return task.without_pooling(str(error))
    return task


def _as_module_lora(module: PeftModule, site: TargetModule) -> PeftModule:
    """The factors of a weight that is stored as [inputs, outputs] change places."""
    is_embedding = site.kind == "embedding"
    if not (module.is_parameter and (lora := module.lora) and (is_embedding or site.transposed)):
        return module
    return replace(module, lora=replace(lora, a=lora.b.T, b=lora.a.T), is_embedding=is_embedding)


def _join_qkv(modules: dict[str, PeftModule], target_modules: TargetModules) -> None:
    """Tinker trains the three parts of Qwen3.5's `in_proj_qkv` apart. Their ranks add up."""
    for layer in [name.removesuffix("q") for name in modules if name.endswith(".in_proj_q")]:
        parts = [modules.get(layer + part, PeftModule([])) for part in "qkv"]
        loras = [part.lora for part in parts if part.lora and len(part.keys) == 2]
        name = target_modules.find(f"{layer}qkv")
        if len(loras) == 3 and name not in modules and len({f.a.shape[1:] for f in loras}) == 1:
            a = torch.cat([lora.scale * lora.a.float() for lora in loras])
            b = torch.block_diag(*(lora.b.float() for lora in loras))
            keys = [key for part in "qkv" for key in modules.pop(layer + part).keys]
            modules[name] = PeftModule(keys, LoraWeights(a, b, 1.0))


def _share_tied(modules: dict[str, PeftModule], tokens_name: str, head_name: str) -> None:
    """What overwrites one side of a tied pair also shows on the other."""
    tokens, head = (modules.get(name, PeftModule([])) for name in (tokens_name, head_name))
    written = [side.shared_weight for side in (tokens, head) if side.shared_weight is not None]
    shared = written[0] if written else None
    if len(written) == 2 and not written[0].equal(written[1]):
        raise AdapterError(
            f"it saves different weights for {tokens_name} and {head_name}, which the base model "
            "ties; PEFT would load only one of them"
        )
    modules[tokens_name] = replace(tokens, shared_weight=shared)
    # A private head has no part in the embedding's trained tokens, unless PEFT wrapped it for them.
    is_tied = head.private_weight is None or any(".token_adapter." in key for key in head.keys)
    trained_tokens = head.trainable_tokens or (tokens.trainable_tokens if is_tied else None)
    modules[head_name] = replace(head, shared_weight=shared, trainable_tokens=trained_tokens)


def weight_shape(
    site: TargetModule, target_modules: TargetModules, token_count: int
) -> tuple[int, ...]:
    """The shape of a module's weight in a model with this many tokens."""
    has_tokens = site is target_modules.embed_tokens or site is target_modules.lm_head
    added = token_count - target_modules.vocab_size if has_tokens else 0
    return (site.shape[0] + added, *site.shape[1:])


def vocab_size(modules: dict[str, PeftModule], target_modules: TargetModules) -> int:
    """The number of tokens that the saved embedding and head agree on."""
    tokens, head = target_modules.embed_tokens, target_modules.lm_head

    def rows(site: TargetModule) -> int:
        weight = modules.get(site.name, PeftModule([])).saved_weight
        added = 0 if weight is None or weight.dim() == 0 else len(weight) - site.shape[0]
        return target_modules.vocab_size + added

    if rows(tokens) != rows(head) or rows(head) < 1:
        raise AdapterError(f"{tokens.name} has {rows(tokens)} tokens and {head.name} {rows(head)}")
    if rows(head) > target_modules.vocab_size and not target_modules.can_add_tokens:
        raise AdapterError(
            f"it adds tokens to {tokens.name}, and the base model has a second table of tokens "
            "that cannot grow with it"
        )
    return rows(head)


def _patch(
    module: PeftModule, site: TargetModule, shape: tuple[int, ...], dtype: torch.dtype
) -> Patch:
    """Everything but the LoRA factors, which are only checked."""
    patch = Patch(outputs=shape[1] if site.kind == "embedding" else shape[0])
    if site.kind == "experts":
        return patch
    if (weight := module.saved_weight) is not None:
        if site.kind == "head":
            return _whole_head(module, weight, site)
        expect_shape(site, "weight", weight, shape[::-1] if site.transposed else shape)
        weight = weight.T if site.transposed else weight
    if module.bias is not None:
        if site.bias is None:
            raise AdapterError(f"it saves a bias for {site.name}, which has none in the base model")
        expect_shape(site, "bias", module.bias, (patch.outputs,))
        patch.bias = None if module.bias.float().equal(site.bias) else module.bias.float()
    if site.kind == "norm":
        if module.lora or module.trainable_tokens:
            raise AdapterError(f"{site.name} is a norm, which can only be replaced whole")
        if weight is not None and not weight.float().equal(site.weight()):
            patch.gain = weight.float() + site.offset
        return patch

    saved = site.unquantized or site.weight
    if module.trainable_tokens:
        ids, rows = module.trainable_tokens
        expect_shape(site, "trainable_tokens_delta", rows, (len(ids), shape[1]))
        if max(ids, default=0) >= shape[0]:
            raise AdapterError(f"trainable_token_indices exceeds the {shape[0]} of {site.name}")
        weight = (saved() if weight is None else weight).to(dtype, copy=True)
        weight[ids] = rows.to(dtype)
    if weight is not None:
        _replace_rows(patch, weight.to(dtype), saved())
    if module.lora:
        _check_lora(module, module.lora, site, shape)
        if module.magnitude is not None:
            expect_shape(site, "lora_magnitude_vector", module.magnitude, (patch.outputs,))
            if weight is None or site.unquantized:
                weight = _with_replaced_rows(site.weight(), patch, shape[0])
            patch.gain = module.magnitude.float() / _dora_norms(weight, module.lora, site)
    return patch


def _whole_head(module: PeftModule, weight: Tensor, site: TargetModule) -> Patch:
    if module.lora or module.trainable_tokens:
        raise AdapterError(f"it both replaces {site.name} and has LoRA on it")
    outputs = len(weight) if weight.dim() else 1
    bias = torch.zeros(outputs) if module.bias is None else module.bias.float()
    expect_shape(site, "weight", weight, (outputs, site.shape[1]))
    expect_shape(site, "bias", bias, (outputs,))
    return Patch(outputs, bias=bias, row_ids=torch.arange(outputs), rows=weight)


def _replace_rows(patch: Patch, weight: Tensor, base: Tensor) -> None:
    """Keeps only the rows that differ: PEFT often saves a whole matrix that is unchanged."""
    differs = torch.ones(len(weight), dtype=torch.bool)
    common = min(len(weight), len(base))
    for start in range(0, common, _COMPARED_ROWS):
        rows = slice(start, min(start + _COMPARED_ROWS, common))
        differs[rows] = (weight[rows] != base[rows]).any(dim=1)
    if differs.any():
        patch.row_ids = differs.nonzero().flatten()
        patch.rows = weight if differs.all() else weight[differs]


def _with_replaced_rows(base: Tensor, patch: Patch, count: int) -> Tensor:
    weight = torch.nn.functional.pad(base, (0, 0, 0, count - len(base)))
    if patch.rows is not None:
        weight[patch.row_ids] = patch.rows.to(weight.dtype)
    return weight


def _check_lora(
    module: PeftModule, lora: LoraWeights, site: TargetModule, shape: tuple[int, ...]
) -> None:
    if module.is_embedding != (site.kind == "embedding"):
        raise AdapterError(f"the LoRA tensors of {site.name} are for another kind of module")
    outputs, inputs = shape[::-1] if site.kind == "embedding" else shape
    expect_shape(site, "LoRA A", lora.a, (lora.rank, inputs))
    expect_shape(site, "LoRA B", lora.b, (outputs, lora.rank))
    if lora.bias is not None:
        expect_shape(site, "lora_B.bias", lora.bias, (outputs,))


def _dora_norms(weight: Tensor, lora: LoraWeights, site: TargetModule) -> Tensor:
    weight = weight.T if site.kind == "embedding" else weight
    total = torch.addmm(weight.float(), lora.b.float(), lora.a.float(), alpha=lora.scale)
    return total.square_().sum(dim=1).sqrt_()


def expect_shape(site: TargetModule, what: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"the {what} of {site.name} has shape {list(tensor.shape)}, but this base model needs "
            f"{list(shape)}; was it trained on another?"
        )
