"""Finds the target modules of a transformers model, and runs it to see which can be adapted."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from lorabay.layers.target_modules import ModuleKind, TargetModule, TargetModules
from lorabay.models.transformers.experts import (
    ReplacedLinear,
    is_experts,
    is_router,
    projections,
    run_experts,
)
from lorabay.models.transformers.loading import as_startup_error
from lorabay.models.transformers.model_classes import POOLER, pretraining_heads
from lorabay.models.transformers.module_call import has_lm_head
from lorabay.models.transformers.patching import embedding_scale, layer_of, weight_matrix
from lorabay.utils.errors import StartupError

# Adapters that were trained on a class with these parts may have tensors for them.
_TOWER_PREFIXES: tuple[str, ...] = (
    "visual.",
    "vision_tower.",
    "vision_model.",
    "multi_modal_projector.",
    "audio_tower.",
)


def list_target_modules(module: Any) -> TargetModules:
    """Lists the module's layers. It may be on the meta device."""
    unused_modules = _TOWER_PREFIXES
    names = {layer: name for name, layer in module.named_modules() if _kind(layer)}
    with as_startup_error("the model has no embedding of tokens"):
        embed_tokens = module.get_input_embeddings()
    if _kind(embed_tokens) != "embedding":
        raise StartupError("the model does not begin with an embedding of tokens")
    if not has_lm_head(module):
        lm_head = embed_tokens
        names = {layer: name for layer, name in names.items() if not name.startswith(POOLER)}
        poolers = (POOLER, f"{module.base_model_prefix}.{POOLER}")
        unused_modules += (*poolers, *pretraining_heads(module.config))
    elif _kind(lm_head := module.get_output_embeddings()) != "linear":
        raise StartupError("the model does not end with a linear head")

    targets: dict[str, TargetModule] = {}
    for layer, name in names.items():
        if is_experts(layer):
            for target in _expert_targets(len(targets), name, layer):
                targets[target.name] = target
        else:
            targets[name] = _target(len(targets), name, layer)
    return TargetModules(
        by_index=list(targets.values()),
        embed_tokens=targets[names[embed_tokens]],
        lm_head=targets[names[lm_head]],
        is_tied=embed_tokens is not lm_head and embed_tokens.weight is lm_head.weight,
        vocab_size=len(embed_tokens.weight),
        unused_modules=unused_modules,
    )


def with_refusals(
    module: Any, target_modules: TargetModules, run_model: Callable[[], object], vocab_size: int
) -> TargetModules:
    """Marks the layers that an adapter cannot change. `vocab_size` is the width of the logits.

    `run_model` must run the module as requests will, so that each layer's use can be observed."""
    if vocab_size > target_modules.vocab_size:
        raise StartupError("the model's head has tokens that its embedding lacks")
    embed_tokens = target_modules.embed_tokens
    lm_head = target_modules.lm_head
    layers = [layer_of(module, target) for target in target_modules]
    vocabulary_layers = {layers[embed_tokens.index], layers[lm_head.index]}
    by_layer = _find_refusals(module, set(layers), run_model, vocabulary_layers, vocab_size)
    # A pattern also covers the experts that no token was routed to in this run.
    by_pattern = {}
    for target, layer in zip(target_modules, layers, strict=True):
        if layer in by_layer:
            by_pattern[name_pattern(target.name)] = by_layer[layer]
    marked = [replace(t, refusal=by_pattern.get(name_pattern(t.name))) for t in target_modules]
    return replace(
        target_modules,
        by_index=marked,
        embed_tokens=marked[embed_tokens.index],
        lm_head=marked[lm_head.index],
        vocab_size=vocab_size,
    )


def plain_target_modules(module: Any, prefix: str, first_index: int) -> list[TargetModule]:
    """Lists the layers of a module that needs no probe, such as a vision tower."""
    targets: list[TargetModule] = []
    for name, layer in module.named_modules(prefix=prefix):
        if _kind(layer):
            targets.append(_target(first_index + len(targets), name, layer))
    return targets


def _find_refusals(
    module: Any,
    layers: set[nn.Module],
    run_model: Callable[[], object],
    vocabulary_layers: set[nn.Module],
    vocab_size: int,
) -> dict[nn.Module, str]:
    """Returns why some layers cannot be adapted."""
    watcher = _LayerWatcher(module, layers)
    with watcher.watching():
        run_model()
    refusals = watcher.refusals
    for owners in watcher.owners.values():
        if len(owners) > 1 and owners != vocabulary_layers:
            refusals |= dict.fromkeys(owners, "shares a parameter with another module")
    if any(len(weight_matrix(layer)) != vocab_size for layer in vocabulary_layers):
        reason = "has an embedding and logits of different sizes"
        refusals |= dict.fromkeys(vocabulary_layers, reason)
    return refusals


def _kind(layer: Any) -> ModuleKind | None:
    if is_experts(layer):
        return "experts"
    if not isinstance(getattr(layer, "weight", None), nn.Parameter):
        return None
    if isinstance(layer, nn.Linear | Conv1D) or is_router(layer):
        return "linear"
    if isinstance(layer, nn.Embedding):
        return "embedding"
    has_layers = any(True for child in layer.children() for _ in child.parameters())
    return "norm" if layer.weight.dim() == 1 and not has_layers else None


def _target(index: int, name: str, layer: Any) -> TargetModule:
    kind = _kind(layer)
    assert kind

    def read_weight() -> Tensor:
        return weight_matrix(layer).to("cpu", copy=True)

    weight: Callable[[], Tensor] = read_weight
    if kind == "norm":
        # Copy it at once, since during a step a norm may hold the weight of the running adapter.
        weight = _host_copy(layer.weight).clone
    bias = getattr(layer, "bias", None)
    return TargetModule(
        index=index,
        name=name,
        kind=kind,
        shape=tuple(weight_matrix(layer).shape),
        weight=weight,
        bias=_host_copy(bias) if isinstance(bias, Tensor) else None,
        transposed=isinstance(layer, Conv1D),
    )


def _host_copy(vector: Tensor) -> Tensor:
    return vector if vector.is_meta else vector.detach().to("cpu", torch.float32, copy=True)


def _expert_targets(first_index: int, name: str, layer: Any) -> Iterator[TargetModule]:
    for index, (projection, weights) in enumerate(projections(layer).items(), first_index):
        yield TargetModule(
            index=index,
            name=f"{name}.{projection}",
            kind="experts",
            shape=tuple(weights.shape[1:]),
            weight=partial(_read_experts, layer, projection),
            transposed=layer.is_transposed,
            num_experts=len(weights),
            interleaved=projection == "gate_up_proj" and not layer.is_concatenated,
        )


def _read_experts(layer: Any, projection: str) -> Tensor:
    return projections(layer)[projection].to("cpu", copy=True)


def name_pattern(name: str) -> str:
    """Returns the name without its numbers, which is the same in every layer and expert."""
    return re.sub(r"\.\d+\b", ".N", name)


class _LayerWatcher(TorchFunctionMode):
    """Observes a forward pass, and records the layers for which a patch would be wrong.

    Those are the layers whose weights are used elsewhere, or that compute more than a plain one."""

    def __init__(self, module: nn.Module, layers: set[nn.Module]) -> None:
        super().__init__()
        self._layers = layers
        self._running: list[nn.Module] = []
        self.refusals: dict[nn.Module, str] = {}
        self.owners: dict[int, set[nn.Module]] = defaultdict(set)  # by a parameter's id
        for owner in module.modules():
            for parameter in owner.parameters(recurse=False):
                self.owners[id(parameter)].add(owner)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave, with_kwargs=True))
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # Reading a weight's dtype or shape does not count as using it.
        if any(isinstance(value, Tensor) for value in tree_leaves(result)):
            for argument in tree_leaves((args, kwargs)):
                owners = self.owners.get(id(argument), set())
                if owners.isdisjoint(self._running):
                    reason = "uses its weights without calling it"
                    self.refusals |= dict.fromkeys(owners & self._layers, reason)
        return result

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self._running.append(layer)

    def _leave(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_router(layer):
            if not _is_one_matmul(layer, args, kwargs, output):
                self.refusals[layer] = "uses its weight for more than one plain matmul"
        elif _kind(layer) != "norm" and (kwargs or not _is_plain(layer, args, output)):
            self.refusals[layer] = f"makes more of it than a plain {_kind(layer)} layer"
        self._running.pop()


def _is_plain(layer: Any, args: Any, output: Any) -> bool:
    """Returns whether the output is that of a plain linear layer, embedding or set of experts."""
    num_inputs = 3 if is_experts(layer) else 1
    if len(args) != num_inputs or not all(isinstance(value, Tensor) for value in (*args, output)):
        return False
    if type(layer) in (nn.Linear, Conv1D):
        return True
    try:
        if is_experts(layer):
            plain = run_experts(layer, partial(_expert_matmul, layer), lambda _: (), *args)
        elif isinstance(layer, nn.Embedding):
            plain = layer.weight[args[0]] * embedding_scale(layer)
        else:
            plain = nn.functional.linear(args[0], layer.weight, layer.bias)
    except (IndexError, RuntimeError):
        return False
    if plain.shape != output.shape:
        return False
    rounding = 16 * torch.finfo(next(layer.parameters()).dtype).eps
    return bool((plain - output).norm() <= rounding * plain.norm())


def _expert_matmul(layer: Any, projection: str, expert: int, x: Tensor) -> Tensor:
    return nn.functional.linear(x, projections(layer)[projection][expert])


def _is_one_matmul(router: Any, args: Any, kwargs: Any, output: Any) -> bool:
    """Returns whether a router uses its parameters only in one call of `linear`, on all rows."""
    # PEFT would add its term to such a layer's result, and not to the matmul within.
    if isinstance(router, nn.Linear) and isinstance(output, Tensor):
        return False
    parameters = {
        name: parameter
        for name, parameter in router.named_parameters(recurse=False)
        if name in ("weight", "bias")
    }
    # Run a copy whose parameters are NaN, and give only `linear` the real ones. Any other use of
    # them then changes the output.
    poisoned = copy.copy(router)
    for name, parameter in parameters.items():
        vars(poisoned)[name] = torch.full_like(parameter, torch.nan)
    rows_per_call = []

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows_per_call.append(x.shape[:-1].numel())
        real = {name: parameter.to(x.dtype) for name, parameter in parameters.items()}
        return nn.functional.linear(x, **real)

    try:
        with ReplacedLinear(linear):
            repeated = tree_leaves(type(router).forward(poisoned, *args, **kwargs))
        if rows_per_call != [args[0].shape[:-1].numel()]:
            return False
        pairs = zip(repeated, tree_leaves(output), strict=True)
        return all(a is b or a.equal(b) for a, b in pairs)
    except Exception:  # the layer is not a router after all
        return False
