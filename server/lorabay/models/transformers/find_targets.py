"""Finds the sites of transformers' module, and watches it run to see which can be adapted."""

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
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from lorabay.layers.target_modules import ModuleKind, TargetModule, TargetModules
from lorabay.models.transformers.adapted import embedding_scale, matrix
from lorabay.models.transformers.experts import (
    ReplacedLinear,
    is_experts,
    is_router,
    projections,
    run_experts,
)
from lorabay.utils.errors import StartupError

# Adapters that were trained on a class with these parts may have tensors for them.
_TOWERS = ("visual.", "vision_tower.", "vision_model.", "multi_modal_projector.", "audio_tower.")
_LONGEST_NAME = 300  # that transformers' regexes are given


def find_target_modules(
    module: Any, exercise: Callable[[], object], vocab_size: int
) -> TargetModules:
    """`exercise` runs the model in each way in which requests will."""
    layers = {name: layer for name, layer in module.named_modules() if _kind(layer)}
    names = {layer: name for name, layer in layers.items()}
    tokens, head = module.get_input_embeddings(), module.get_output_embeddings()
    if (_kind(tokens), _kind(head)) != ("embedding", "linear"):
        raise StartupError("the model does not begin with an embedding and end with a linear head")
    if vocab_size > len(tokens.weight):
        raise StartupError("the model's head has tokens that its embedding lacks")

    watch = _Watch(module, set(names))
    with watch.watching():
        exercise()
    # An expert that no token reached here is used as its neighbours are.
    refusals = {pattern(names[layer]): reason for layer, reason in watch.refusals.items()}
    for sharers in watch.owners.values():
        if len(sharers) > 1 and sharers != {tokens, head}:
            shared = [pattern(names[layer]) for layer in sharers if layer in names]
            refusals |= dict.fromkeys(shared, "shares a parameter with another module")
    if not len(tokens.weight) == len(matrix(head)) == vocab_size:
        ends = pattern(names[tokens]), pattern(names[head])
        refusals |= dict.fromkeys(ends, "has an embedding and logits of different sizes")

    target_modules: dict[str, TargetModule] = {}
    for name, layer in layers.items():
        found = (_expert_sites if is_experts(layer) else _site)(len(target_modules), name, layer)
        target_modules |= {s.name: replace(s, refusal=refusals.get(pattern(name))) for s in found}
    renamings = [r for r in get_model_conversion_mapping(module) if isinstance(r, WeightRenaming)]
    return TargetModules(
        by_index=list(target_modules.values()),
        embed_tokens=target_modules[names[tokens]],
        lm_head=target_modules[names[head]],
        is_tied=tokens.weight is head.weight,
        vocab_size=vocab_size,
        unused_modules=_TOWERS,
        rename=partial(_rename, renamings),
    )


def plain_target_modules(module: Any, prefix: str, first: int) -> list[TargetModule]:
    """Of a module that simply calls its layers."""
    layers = [(name, layer) for name, layer in module.named_modules(prefix=prefix) if _kind(layer)]
    return [site for index, each in enumerate(layers, first) for site in _site(index, *each)]


def _kind(layer: Any) -> ModuleKind | None:
    if is_experts(layer):
        return "experts"
    if not isinstance(getattr(layer, "weight", None), nn.Parameter):
        return None
    if isinstance(layer, nn.Linear | Conv1D) or is_router(layer):
        return "linear"
    if isinstance(layer, nn.Embedding):
        return "embedding"
    return "norm" if layer.weight.dim() == 1 else None


def _site(index: int, name: str, layer: Any) -> Iterator[TargetModule]:
    kind, bias = _kind(layer), getattr(layer, "bias", None)
    assert kind

    def weight() -> Tensor:
        return matrix(layer).to("cpu", copy=True)

    yield TargetModule(
        index,
        name,
        kind,
        tuple(matrix(layer).shape),
        # During a step, a norm may hold the weight of the adapter that is running.
        layer.weight.to("cpu", torch.float32, copy=True).clone if kind == "norm" else weight,
        bias.to("cpu", torch.float32) if isinstance(bias, Tensor) else None,
        transposed=isinstance(layer, Conv1D),
    )


def _expert_sites(first: int, name: str, layer: Any) -> Iterator[TargetModule]:
    for index, (projection, weights) in enumerate(projections(layer).items(), first):
        yield TargetModule(
            index,
            f"{name}.{projection}",
            "experts",
            tuple(weights.shape[1:]),
            partial(weights.to, "cpu", copy=True),
            transposed=layer.is_transposed,
            num_experts=len(weights),
            interleaved=projection == "gate_up_proj" and not layer.is_concatenated,
        )


def pattern(name: str) -> str:
    """The same for a module of every layer, and of every expert."""
    return re.sub(r"\.\d+\b", ".N", name)


def _rename(renamings: list[Any], name: str) -> str:
    """From what an older release of transformers called it."""
    if len(name) > _LONGEST_NAME:
        return name
    return str(rename_source_key(f"{name}.weight", renamings, [])[0]).removesuffix(".weight")


class _Watch(TorchFunctionMode):
    """Notes the layers whose part in the model is more than the arithmetic that a patch changes."""

    def __init__(self, module: nn.Module, layers: set[nn.Module]) -> None:
        super().__init__()
        self._layers, self._running = layers, list[nn.Module]()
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
        # Asking for a weight's dtype or shape is no use of it.
        if any(isinstance(each, Tensor) for each in tree_leaves(result)):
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
            if not _is_one_product(layer, args, kwargs, output):
                self.refusals[layer] = "uses its weight otherwise than in one plain product"
        elif _kind(layer) != "norm" and (kwargs or not _is_plain(layer, args, output)):
            self.refusals[layer] = f"makes more of it than a plain {_kind(layer)} layer"
        self._running.pop()


def _is_plain(layer: Any, args: Any, output: Any) -> bool:
    tensors = [each for each in (*args, output) if isinstance(each, Tensor)]
    if not len(tensors) == len(args) + 1 == (4 if is_experts(layer) else 2):
        return False
    if type(layer) in (nn.Linear, Conv1D):
        return True
    try:
        if is_experts(layer):
            plain = run_experts(layer, lambda _: (), *args)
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


def _is_one_product(router: Any, args: Any, kwargs: Any, output: Any) -> bool:
    """Whether it gives the same when only one call of `linear`, on all rows, has its parameters."""
    # PEFT would add its term to such a layer's result, and not to the product within.
    if isinstance(router, nn.Linear) and isinstance(output, Tensor):
        return False
    own = {n: p for n, p in router.named_parameters(recurse=False) if n in ("weight", "bias")}
    blank, rows = copy.copy(router), []
    vars(blank).update({name: torch.full_like(p, torch.nan) for name, p in own.items()})

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows.append(x.shape[:-1].numel())
        return nn.functional.linear(x, **{name: p.to(x.dtype) for name, p in own.items()})

    try:
        with ReplacedLinear(linear):
            again = tree_leaves(type(router).forward(blank, *args, **kwargs))
        pairs = zip(again, tree_leaves(output), strict=True)
        return rows == [args[0].shape[:-1].numel()] and all(a is b or a.equal(b) for a, b in pairs)
    except Exception:  # it is not what it was taken for
        return False
