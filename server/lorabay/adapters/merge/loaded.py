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
    task = _common_task(adapters, target_modules)
    changed = [target_modules[i] for i in sorted({i for _, held in adapters for i in held.patches})]
    members = [Member(name, _loras(name, held, target_modules)) for name, held in adapters]
    patches = {site.index: _common_rest(adapters, site) for site in changed}
    if recipe.strategy != "cat":
        _refuse_overlap(changed, recipe)
    loras = merge(members, recipe)
    lora_biases: dict[int, LoraBias] = {}
    for site in changed:
        if lora := loras.get(site.name):
            bias = add_lora(patches[site.index], lora, site)
            lora_biases |= {site.index: bias} if bias else {}
    return ConvertedAdapter(patches, adapters[0][1].vocab_size, lora_biases, task)


def _common_task(
    adapters: Sequence[tuple[str, ConvertedAdapter]], target_modules: TargetModules
) -> Task | None:
    """Returns None if it is the base model's."""
    tasks = [held.task or target_modules.task for _, held in adapters]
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
    """Only a plain sum can leave the same weights at two sites."""
    names = {site.name for site in changed if site.num_experts}
    for experts, _, projection in (name.rpartition(".") for name in sorted(names)):
        if projection in ("gate_proj", "up_proj") and f"{experts}.gate_up_proj" in names:
            raise AdapterError(
                f"the adapters have gate and up of {experts} both fused and apart, which cat can "
                f"merge and {recipe.strategy} cannot"
            )


def _loras(
    name: str, held: ConvertedAdapter, target_modules: TargetModules
) -> dict[str, LoraWeights]:
    loras = {}
    for index, patch in held.patches.items():
        site, bias = target_modules[index], held.lora_biases.get(index)
        if patch.a is not None and patch.b is not None:
            if patch.gain is not None:
                raise AdapterError(f"{name!r} uses DoRA, which cannot be merged")
            a = patch.a.T if site.kind == "embedding" else patch.a
            loras[site.name] = LoraWeights(a, patch.b, patch.scale, bias.unscaled if bias else None)
    return loras


def _common_rest(adapters: Sequence[tuple[str, ConvertedAdapter]], site: TargetModule) -> Patch:
    """What the adapters change at a site besides LoRA. It has no weighted sum, so must agree."""

    def rest(held: ConvertedAdapter) -> Patch:
        patch = held.patches.get(site.index, Patch(site.outputs))
        bias = held.lora_biases.get(site.index)
        return replace(patch, a=None, b=None, scale=1.0, bias=bias.beneath if bias else patch.bias)

    (first_name, first), *others = [(name, rest(held)) for name, held in adapters]
    for name, other in others:
        if not all(map(_same, vars(first).values(), vars(other).values())):
            raise AdapterError(
                f"{first_name!r} and {name!r} differ in the saved weights of {site.name}, and only "
                "LoRA factors can be merged"
            )
    return first


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b)
    return a == b
