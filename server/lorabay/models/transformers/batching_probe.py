"""Probes whether requests can be packed into one pass, and which layers then get their tokens."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorabay.layers.kv_cache import block_bytes
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.models.transformers.alibi import replace_alibi_attention
from lorabay.models.transformers.find_targets import name_pattern
from lorabay.models.transformers.loading import describe_error
from lorabay.models.transformers.packed_pass import (
    ATTN_IMPLEMENTATION,
    CannotBatch,
    PackedPass,
    PagedSpec,
)
from lorabay.models.transformers.patching import layer_of
from lorabay.models.transformers.probe import (
    STEPS,
    TEXT_LENGTHS,
    ReferenceRun,
    TextChunk,
    in_float32,
)
from lorabay.models.transformers.recurrent import fuse_mamba2_layers, replace_recurrent_functions
from lorabay.ops import LayerCache, TokenChunk
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import BLOCK_SIZE, ReferenceBackend

# These config keys take effect only after more tokens than the probe's texts have.
_UNPROBED_KEYS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")


class Batching(NamedTuple):
    paged_specs: list[PagedSpec]  # of each layer that holds state, in the order in which they run
    aligned: set[int]  # the indices of the target modules that get a row for each token


def probe_batching(module: Any, reference: ReferenceRun, target_modules: TargetModules) -> Batching:
    """Switches the module to packed passes, or raises `CannotBatch` and leaves it as it was."""
    has_attention = module._can_set_attn_implementation()
    has_recurrence = replace_recurrent_functions(module)
    has_alibi = replace_alibi_attention(module)
    if not (has_attention or has_recurrence or has_alibi):
        raise CannotBatch("it has no attention that can be replaced")
    probe = _BatchingProbe(module, reference)
    try:
        if has_attention:
            module.set_attn_implementation(ATTN_IMPLEMENTATION)
        fuse_mamba2_layers(module, module.device)
        with in_float32(module):
            probe.check()
            aligned = probe.find_aligned(target_modules)
    except Exception as error:
        if has_attention:
            module.set_attn_implementation("eager")
        reason = error if isinstance(error, CannotBatch) else describe_error(error)
        raise CannotBatch(reason) from error
    return Batching(probe.paged_specs, {target.index for target in aligned})


class _BatchingProbe:
    """Checks whether requests can share a pass, on the reference ops with one block per text."""

    def __init__(self, module: Any, reference: ReferenceRun) -> None:
        self.paged_specs: list[PagedSpec] = []
        self._module = module
        self._device = module.device
        self._reference = reference
        self._caches: list[Tensor] = []

    def check(self) -> None:
        """Raises `CannotBatch` unless the texts, chunked and packed, match the reference."""
        config = self._module.config.get_text_config(decoder=True)
        for key in _UNPROBED_KEYS:
            if getattr(config, key, None):
                raise CannotBatch(f"its config has {key}")
        logits: list[list[Tensor]] = [[] for _ in TEXT_LENGTHS]
        for step in STEPS:
            sizes = [chunk.end - chunk.start for chunk in step]
            parts = self._run(step, range(sum(sizes))).split(sizes)
            for chunk, part in zip(step, parts, strict=True):
                logits[chunk.text].append(part)
        if not self.paged_specs:
            raise CannotBatch("it has no attention that can be replaced")
        if problem := self._reference.mismatch([torch.cat(parts) for parts in logits]):
            raise CannotBatch(problem)

    def find_aligned(self, target_modules: TargetModules) -> list[TargetModule]:
        """Finds the *aligned* layers, whose input has one row for each token, in order.

        Only in those is each row's adapter known.

        The LM head must get one row for each token whose logits are wanted.
        """
        candidates = []
        for target in target_modules:
            has_rows = target.kind in ("linear", "experts") or target is target_modules.embed_tokens
            if has_rows and not target.refusal:
                candidates.append(target)
        texts = [TextChunk(text, 0, length) for text, length in enumerate(TEXT_LENGTHS)]
        num_tokens = sum(TEXT_LENGTHS)
        alone = [self._record_inputs(candidates, [text], [text.end - 1]) for text in texts]
        together = self._record_inputs(candidates, texts, [texts[0].end - 1, num_tokens - 1])

        # Go by name pattern, since an expert may have happened to get every token in this run.
        unaligned = set()
        for target in candidates:
            is_lm_head = target is target_modules.lm_head and target.kind == "linear"
            num_rows = len(texts) if is_lm_head else num_tokens
            calls_alone = [inputs[target.index] for inputs in alone]
            if not _is_concatenation(together[target.index], calls_alone, num_rows):
                unaligned.add(name_pattern(target.name))
        return [target for target in candidates if name_pattern(target.name) not in unaligned]

    def _record_inputs(
        self, targets: list[TargetModule], chunks: Sequence[TextChunk], logits_rows: list[int]
    ) -> dict[int, list[Tensor]]:
        """Runs a pass, and returns a few columns of each call's input, by the target's index."""
        inputs: dict[int, list[Tensor]] = defaultdict(list)

        def record(target: TargetModule, layer: Any, args: Any) -> None:
            rows = args[0].reshape(-1, 1 if target.kind == "embedding" else args[0].shape[-1])
            inputs[target.index].append(rows[:, :16].to(torch.float32, copy=True))

        with ExitStack() as hooks:
            for target in targets:
                layer = layer_of(self._module, target)
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, target)))
            self._run(chunks, logits_rows)
        return inputs

    def _run(self, text_chunks: Sequence[TextChunk], logits_rows: Sequence[int]) -> Tensor:
        chunks = [
            TokenChunk(self._reference.texts[text][start:end], start, None, [[text]])
            for text, start, end in text_chunks
        ]
        backend = ReferenceBackend(WeightFormat(torch.float32))
        no_adapters = torch.empty(0)
        ops: Any = _OnDevice(backend.eager_ops(0, no_adapters, no_adapters)(chunks), self._device)
        calls = count()

        def next_cache(spec: PagedSpec) -> LayerCache:
            call = next(calls)
            if call == len(self.paged_specs):
                self.paged_specs.append(spec)
                elements = block_bytes(spec, backend, BLOCK_SIZE) // torch.float32.itemsize
                self._caches.append(torch.zeros(len(TEXT_LENGTHS), elements, device=self._device))
            if spec != self.paged_specs[call]:
                raise CannotBatch("its attention changes from pass to pass")
            return LayerCache(self._caches[call])

        return PackedPass(chunks, ops, next_cache).run(self._module, logits_rows).logits


class _OnDevice:
    """Has the reference ops make their own tensors on the module's device."""

    def __init__(self, ops: object, device: torch.device) -> None:
        self._ops = ops
        self._device = device

    def __getattr__(self, name: str) -> Any:
        def op(*args: Any) -> Any:
            with self._device:
                return getattr(self._ops, name)(*args)

        return op


def _is_concatenation(calls: list[Tensor], calls_alone: list[list[Tensor]], num_rows: int) -> bool:
    """Returns whether each call in a packed pass got the rows that it got for each text alone."""
    if not calls or any(len(text_calls) != len(calls) for text_calls in calls_alone):
        return False
    for rows, *parts in zip(calls, *calls_alone, strict=True):
        expected = torch.cat(parts)
        if not len(rows) == len(expected) == num_rows:
            return False
        if not (rows - expected).norm() <= 1e-2 * expected.norm():
            return False
    return True
