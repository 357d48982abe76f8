"""Merges adapters as the shard holds them, so a merge never sees other weights than they serve."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lorabay.adapters.convert.patches import ConvertedAdapter, LoraBias, add_lora
from lorabay.adapters.formats.peft_adapter import LoraWeights
from lorabay.adapters.merge.arithmetic import Member, merge
from lorabay.adapters.merge.recipe import Recipe
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.ops.patch import Patch
from lorabay.pooling.task import Task
from lorabay.utils.errors import AdapterError


def merge_loaded(
    adapters: Sequence[tuple[str, ConvertedAdapter]], recipe: Recipe, target_modules: TargetModules
) -> ConvertedAdapter:
    """Merges adapters, which are given with their names for error messages."""
    task = _common_task(adapters, target_modules)
    changed_indices = {index for _, adapter in adapters for index in adapter.patches}
    changed = [target_modules[index] for index in sorted(changed_indices)]
    members = [Member(name, _loras(name, adapter, target_modules)) for name, adapter in adapters]
    patches = {target.index: _common_non_lora(adapters, target) for target in changed}
    if recipe.strategy != "cat":
        _refuse_overlap(changed, recipe)
    loras = merge(members, recipe)
    lora_biases: dict[int, LoraBias] = {}
    for target in changed:
        if lora := loras.get(target.name):
            bias = add_lora(patches[target.index], lora, target)
            if bias:
                lora_biases[target.index] = bias
    return ConvertedAdapter(patches, adapters[0][1].vocab_size, lora_biases, task)


def _common_task(
    adapters: Sequence[tuple[str, ConvertedAdapter]], target_modules: TargetModules
) -> Task | None:
    """Returns the task that all members must share, or None if it is the base model's."""
    tasks = [adapter.task or target_modules.task for _, adapter in adapters]
    refusal = next(filter(None, (task.info.pooling_refusal for task in tasks)), None)
    if refusal and all(task.info.generates for task in tasks):
        tasks = [task.without_pooling(refusal) for task in tasks]  # the merge then only generates
    for (name, _), task in zip(adapters, tasks, strict=True):
        if task != tasks[0]:
            raise AdapterError(
                f"{adapters[0][0]!r} and {name!r} differ in their task, labels, pooling or "
                "invocation"
            )
    return None if tasks[0] == target_modules.task else tasks[0]


def _refuse_overlap(changed: list[TargetModule], recipe: Recipe) -> None:
    """Refuses LoRA on both fused and separate gate and up projections of the same experts.

    Only a plain sum can leave the same weights in two target modules."""
    names = {target.name for target in changed if target.num_experts}
    for name in sorted(names):
        experts, _, projection = name.rpartition(".")
        if projection in ("gate_proj", "up_proj") and f"{experts}.gate_up_proj" in names:
            raise AdapterError(
                f"the adapters have gate and up of {experts} both fused and apart, which cat can "
                f"merge and {recipe.strategy} cannot"
            )


def _loras(
    name: str, adapter: ConvertedAdapter, target_modules: TargetModules
) -> dict[str, LoraWeights]:
    loras = {}
    for index, patch in adapter.patches.items():
        target = target_modules[index]
        bias = adapter.lora_biases.get(index)
        if patch.a is not None and patch.b is not None:
            if patch.gain is not None:
                raise AdapterError(f"{name!r} uses DoRA, which cannot be merged")
            a = patch.a.T if target.kind == "embedding" else patch.a
            loras[target.name] = LoraWeights(
                a, patch.b, patch.scale, bias.unscaled if bias else None
            )
    return loras


def _common_non_lora(
    adapters: Sequence[tuple[str, ConvertedAdapter]], target: TargetModule
) -> Patch:
    """Returns what the adapters change in a module besides LoRA.

    That has no weighted sum, so it must be the same in all."""

    def without_lora(adapter: ConvertedAdapter) -> Patch:
        patch = adapter.patches.get(target.index, Patch(target.outputs))
        bias = adapter.lora_biases.get(target.index)
        return replace(
            patch, a=None, b=None, scale=1.0, bias=bias.layer_bias if bias else patch.bias
        )

    (first_name, first), *others = [(name, without_lora(adapter)) for name, adapter in adapters]
    for name, other in others:
        if not all(map(_same, vars(first).values(), vars(other).values())):
            raise AdapterError(
                f"{first_name!r} and {name!r} differ in the saved weights of {target.name}, "
                "and only LoRA factors can be merged"
            )
    return first


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b)
    return a == b
