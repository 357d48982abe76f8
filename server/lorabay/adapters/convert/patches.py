"""Converts an adapter for the base model. Every form that PEFT saves becomes the same `Patch`:

    y = gain · (W'x + scale · B A x) + bias        W' is W with some rows replaced

So the base weights are never written."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorabay.adapters.convert.experts import convert_experts
from lorabay.adapters.convert.pissa import subtract_initial_factors
from lorabay.adapters.convert.tasks import read_task
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.peft_adapter import LoraWeights, PeftAdapter, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.ops.fixed_point import MAX_ROUNDING_ERROR
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.pooling.task import Task
from lorabay.utils.checks import Check, refuse
from lorabay.utils.errors import AdapterError, abridge
from lorabay.utils.files import ADAPTER_CONFIG

_COMPARED_ROWS = 4096  # rows compared at a time, so that it takes little memory
_MIN_SURVIVING_FRACTION = 0.1  # of its terms, which a sum must keep to be precise in float32


@dataclass(frozen=True)
class LoraBias:
    """The two parts of a patch's bias, which a merge must tell apart."""

    unscaled: Tensor  # `lora_B.bias`
    layer_bias: Tensor | None  # the adapter's replacement for the base layer's bias


@dataclass(frozen=True)
class ConvertedAdapter:
    patches: dict[int, Patch]  # by the index of the target module
    vocab_size: int
    lora_biases: dict[int, LoraBias]
    task: Task | None = None  # None if it is the base model's


def convert_adapter(
    adapter: PeftAdapter, target_modules: TargetModules, format: WeightFormat
) -> ConvertedAdapter:
    """Checks an adapter against the base model, and makes a patch for each module it changes."""
    targets = {target.name: target for target in target_modules}
    used_modules = {
        name: module
        for name, module in adapter.modules.items()
        if name in targets or not target_modules.is_unused(name)
    }
    task, task_modules = read_task(adapter, used_modules, target_modules)
    task = _without_custom_pooling(task, adapter.config)
    task = _without_unsupported_vision(task, adapter, target_modules)

    modules = convert_experts(task_modules, adapter.config, target_modules)
    modules = _join_qkv(modules, target_modules)
    if unknown := [key for name in modules.keys() - targets.keys() for key in modules[name].keys]:
        raise AdapterError(f"the base model has no module for {abridge(unknown)}")
    if target_modules.is_tied:
        modules |= _tied_modules(modules, target_modules)

    num_tokens = vocab_size(modules, target_modules)
    patches = {}
    lora_biases = {}
    for name, module in modules.items():
        target = targets[name]
        if init := adapter.config.residual_init:
            module = subtract_initial_factors(module, target, target_modules, init)
        module = _as_module_lora(module, target)
        shape = weight_shape(target, target_modules, num_tokens)
        patch = _patch_without_lora(module, target, shape, format)
        if module.lora and (bias := add_lora(patch, module.lora, target)):
            lora_biases[target.index] = bias
        if patch.size(format) or shape != tuple(target.shape):
            if target.refusal:
                raise AdapterError(f"{name} cannot be adapted, since the model {target.refusal}")
            patches[target.index] = patch
    return ConvertedAdapter(
        patches=patches,
        vocab_size=num_tokens,
        lora_biases=lora_biases,
        task=None if task == target_modules.task else task,
    )


def add_lora(patch: Patch, lora: LoraWeights, target: TargetModule) -> LoraBias | None:
    """Puts LoRA factors into a patch. If they have a bias, returns the parts of the patch's."""
    patch.a = lora.a.T if target.kind == "embedding" else lora.a
    patch.b = lora.b
    patch.scale = lora.scale
    if lora.bias is None:
        return None
    parts = LoraBias(unscaled=lora.bias, layer_bias=patch.bias)
    layer_bias = target.bias if patch.bias is None else patch.bias
    patch.bias = lora.scale * lora.bias.float() + (0 if layer_bias is None else layer_bias)
    return parts


def _without_unsupported_vision(
    task: Task, adapter: PeftAdapter, target_modules: TargetModules
) -> Task:
    """Refuses images if changes to the vision tower cannot be applied. Text is still served."""
    # PEFT would count an aLoRA's invocation among the tower's own tokens, so none apply there.
    supported = (
        set() if adapter.config.invocation_tokens else {target.name for target in target_modules}
    )
    unsupported = [
        name
        for name in adapter.modules
        if name not in supported and target_modules.is_in_vision_tower(name)
    ]
    if not unsupported:
        return task
    refusal = AdapterError(f"its changes to {abridge(unsupported)} are not supported")
    return task.with_info(image_refusal=str(refusal))


def _without_custom_pooling(task: Task, config: AdapterConfig) -> Task:
    """Refuses pooling if the adapter was trained with a custom model class.

    Such a class may attend or pool differently, which its tensors do not show."""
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


def _as_module_lora(module: PeftModule, target: TargetModule) -> PeftModule:
    """Swaps the factors of LoRA on a parameter that is stored as [inputs, outputs]."""
    lora = module.lora
    is_embedding = target.kind == "embedding"
    if not (lora and module.is_parameter and (is_embedding or target.transposed)):
        return module
    return replace(module, lora=replace(lora, a=lora.b.T, b=lora.a.T), is_embedding=is_embedding)


def _join_qkv(
    modules: dict[str, PeftModule], target_modules: TargetModules
) -> dict[str, PeftModule]:
    """Joins the parts of Qwen3.5's `in_proj_qkv`, which Tinker trains separately. Ranks add up."""
    joined = dict(modules)
    for prefix in [name.removesuffix("q") for name in modules if name.endswith(".in_proj_q")]:
        parts = [joined.get(prefix + part, PeftModule([])) for part in "qkv"]
        loras = [part.lora for part in parts if part.lora and len(part.keys) == 2]
        name = target_modules.find(f"{prefix}qkv")
        have_same_inputs = len({lora.a.shape[1:] for lora in loras}) == 1
        if len(loras) == 3 and have_same_inputs and name not in joined:
            a = torch.cat([lora.scale * lora.a.float() for lora in loras])
            b = torch.block_diag(*(lora.b.float() for lora in loras))
            keys = [key for part in parts for key in part.keys]
            for part_name in "qkv":
                del joined[prefix + part_name]
            joined[name] = PeftModule(keys, LoraWeights(a, b, scale=1.0))
    return joined


def _tied_modules(
    modules: dict[str, PeftModule], target_modules: TargetModules
) -> dict[str, PeftModule]:
    """Returns the tied embedding and head, each with what the adapter overwrites in the other."""
    embedding_name = target_modules.embed_tokens.name
    head_name = target_modules.lm_head.name
    embedding = modules.get(embedding_name, PeftModule([]))
    head = modules.get(head_name, PeftModule([]))
    weights = [side.shared_weight for side in (embedding, head) if side.shared_weight is not None]
    if len(weights) == 2 and not weights[0].equal(weights[1]):
        raise AdapterError(
            f"it saves different weights for {embedding_name} and {head_name}, which the base "
            "model ties; PEFT would load only one of them"
        )
    shared = weights[0] if weights else None
    # A private head lacks the embedding's trainable tokens, unless PEFT wrapped it for them.
    is_tied = head.private_weight is None or any(".token_adapter." in key for key in head.keys)
    head_tokens = head.trainable_tokens or (embedding.trainable_tokens if is_tied else None)
    return {
        embedding_name: replace(embedding, shared_weight=shared),
        head_name: replace(head, shared_weight=shared, trainable_tokens=head_tokens),
    }


def weight_shape(
    target: TargetModule, target_modules: TargetModules, num_tokens: int
) -> tuple[int, ...]:
    """Returns the shape of a module's weight in a model with this many tokens."""
    has_tokens = target is target_modules.embed_tokens or target is target_modules.lm_head
    added = num_tokens - target_modules.vocab_size if has_tokens else 0
    return (target.shape[0] + added, *target.shape[1:])


def vocab_size(modules: dict[str, PeftModule], target_modules: TargetModules) -> int:
    """Returns the number of tokens, on which the saved embedding and head must agree."""
    embedding = target_modules.embed_tokens
    head = target_modules.lm_head

    def num_tokens(target: TargetModule) -> int:
        weight = modules.get(target.name, PeftModule([])).saved_weight
        added = 0 if weight is None or weight.dim() == 0 else len(weight) - target.shape[0]
        return target_modules.vocab_size + added

    size = num_tokens(head)
    if num_tokens(embedding) != size or size < 1:
        raise AdapterError(
            f"{embedding.name} has {num_tokens(embedding)} tokens and {head.name} {size}"
        )
    if size > target_modules.vocab_size and not target_modules.can_add_tokens:
        raise AdapterError(
            f"it adds tokens to {embedding.name}, and the base model has a second table of tokens "
            "that cannot grow with it"
        )
    return size


def _patch_without_lora(
    module: PeftModule, target: TargetModule, shape: tuple[int, ...], format: WeightFormat
) -> Patch:
    """Makes a patch of everything but the LoRA factors, which are only checked."""
    patch = Patch(outputs=shape[1] if target.kind == "embedding" else shape[0])
    if target.kind == "experts":
        return patch
    weight = module.saved_weight
    if weight is not None:
        if target.kind == "head":
            return _whole_head(module, weight, target)
        expect_shape(target, "weight", weight, shape[::-1] if target.transposed else shape)
        weight = weight.T if target.transposed else weight
    if module.bias is not None:
        patch.bias = _changed_bias(module.bias, target, patch.outputs)
    if target.kind == "norm":
        if module.lora or module.trainable_tokens:
            raise AdapterError(f"{target.name} is a norm, which can only be replaced whole")
        if weight is not None and not weight.float().equal(target.weight()):
            patch.gain = weight.float() + target.offset
        return patch

    dtype = torch.float32 if format.is_fixed_point else format.dtype
    read_base_weight = target.unquantized or target.weight
    if module.trainable_tokens:
        token_ids, rows = module.trainable_tokens
        expect_shape(target, "trainable_tokens_delta", rows, (len(token_ids), shape[1]))
        if max(token_ids, default=0) >= shape[0]:
            raise AdapterError(f"trainable_token_indices exceeds the {shape[0]} of {target.name}")
        weight = (read_base_weight() if weight is None else weight).to(dtype, copy=True)
        weight[token_ids] = rows.to(dtype)
    if weight is not None:
        _replace_rows(patch, weight, read_base_weight(), format)
    if module.lora:
        _check_lora(module, module.lora, target, shape)
        if module.magnitude is not None:
            expect_shape(target, "lora_magnitude_vector", module.magnitude, (patch.outputs,))
            if weight is None or target.unquantized:
                weight = _with_replaced_rows(target.weight(), patch, shape[0])
            patch.gain = module.magnitude.float() / _dora_norms(weight, module.lora, target)
    return patch


def _changed_bias(bias: Tensor, target: TargetModule, outputs: int) -> Tensor | None:
    """Returns a saved bias in float32, unless it equals the base model's."""
    if target.bias is None:
        raise AdapterError(f"it saves a bias for {target.name}, which has none in the base model")
    expect_shape(target, "bias", bias, (outputs,))
    return None if bias.float().equal(target.bias) else bias.float()


def _whole_head(module: PeftModule, weight: Tensor, target: TargetModule) -> Patch:
    """Makes the patch that replaces a pooling head, which may change its number of outputs."""
    if module.lora or module.trainable_tokens:
        raise AdapterError(f"it both replaces {target.name} and has LoRA on it")
    outputs = len(weight) if weight.dim() else 1
    bias = torch.zeros(outputs) if module.bias is None else module.bias.float()
    expect_shape(target, "weight", weight, (outputs, target.shape[1]))
    expect_shape(target, "bias", bias, (outputs,))
    return Patch(outputs, bias=bias, row_ids=torch.arange(outputs), rows=weight)


def _replace_rows(patch: Patch, weight: Tensor, base: Tensor, format: WeightFormat) -> None:
    """Puts the rows that differ from the base into the patch. PEFT often saves unchanged ones."""
    differs = torch.ones(len(weight), dtype=torch.bool)
    num_common = min(len(weight), len(base))
    for start in range(0, num_common, _COMPARED_ROWS):
        rows = slice(start, min(start + _COMPARED_ROWS, num_common))
        if format.is_fixed_point:  # the base's rows have been rounded
            base_rows = base[rows].float()
            distances = (weight[rows].float() - base_rows).norm(dim=1)
            differs[rows] = distances > MAX_ROUNDING_ERROR * base_rows.norm(dim=1)
        else:
            differs[rows] = (weight[rows].to(format.dtype) != base[rows]).any(dim=1)
    if differs.any():
        patch.row_ids = differs.nonzero().flatten()
        patch.rows = weight if differs.all() else weight[differs]


def _with_replaced_rows(base: Tensor, patch: Patch, num_rows: int) -> Tensor:
    if patch.rows is None:
        return base[:num_rows]
    weight = torch.nn.functional.pad(base, (0, 0, 0, num_rows - len(base)))
    weight[patch.row_ids] = patch.rows.to(weight.dtype)
    return weight


def _check_lora(
    module: PeftModule, lora: LoraWeights, target: TargetModule, shape: tuple[int, ...]
) -> None:
    if module.is_embedding != (target.kind == "embedding"):
        raise AdapterError(f"the LoRA tensors of {target.name} are for another kind of module")
    outputs, inputs = shape[::-1] if target.kind == "embedding" else shape
    expect_shape(target, "LoRA A", lora.a, (lora.rank, inputs))
    expect_shape(target, "LoRA B", lora.b, (outputs, lora.rank))
    if lora.bias is not None:
        expect_shape(target, "lora_B.bias", lora.bias, (outputs,))


def _dora_norms(weight: Tensor, lora: LoraWeights, target: TargetModule) -> Tensor:
    """Returns the norm of each output's weights, with the LoRA added.

    For a row w of the weight and a row b of the scaled B, |w + b A|² is
    |w|² + 2 b A wᵀ + b A Aᵀ bᵀ, in which no term has the size of the weight."""
    weight = (weight.T if target.kind == "embedding" else weight).float()
    a = lora.a.float()
    b = lora.scale * lora.b.float()
    base_squares = torch.linalg.vector_norm(weight, dim=1).square()
    cross_terms = 2 * (b * (weight @ a.T)).sum(dim=1)
    lora_squares = (b * (b @ (a @ a.T))).sum(dim=1)
    squares: Tensor = base_squares + cross_terms + lora_squares
    # Where large terms cancel, that sum is imprecise, so those rows are formed after all.
    term_sizes = base_squares + b.square() @ a.square().sum(dim=1)
    imprecise = ~(squares > _MIN_SURVIVING_FRACTION * term_sizes)
    if imprecise.any():
        squares[imprecise] = torch.addmm(weight[imprecise], b[imprecise], a).square_().sum(dim=1)
    return squares.sqrt_()


def expect_shape(target: TargetModule, what: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"the {what} of {target.name} has shape {list(tensor.shape)}, but this base model "
            f"needs {list(shape)}; was it trained on another?"
        )
