"""Tries packed passes at the start. They are silently wrong for many models."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.models.transformers.adapted import layer_of
from lorabay.models.transformers.comparison import CUTS, ReferenceRun, turns
from lorabay.models.transformers.find_targets import pattern
from lorabay.models.transformers.packing import CannotPack, packed_pass
from lorabay.ops import AttentionConfig, LayerCache, TokenChunk
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import ReferenceBackend

# These take effect only after more tokens than a trial has.
_OUT_OF_REACH = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")


@dataclass
class BatchingProbe:
    """Runs the trial's texts on the reference ops. Each has one KV block."""

    module: Any
    trial: ReferenceRun
    heads: list[AttentionConfig] = field(
        default_factory=list
    )  # of each call of attention in a pass
    _caches: list[Tensor] = field(default_factory=list)

    def compare(self) -> None:
        """Raises unless the texts, in chunks and side by side, give what each gives alone."""
        config = self.module.config.get_text_config(decoder=True)
        for key in _OUT_OF_REACH:
            if getattr(config, key, None):
                raise CannotPack(f"its config has {key}")
        logits: list[list[Tensor]] = [[] for _ in CUTS]
        for turn in turns():
            sizes = [end - start for _, start, end in turn]
            parts = self._run(turn, range(sum(sizes))).split(sizes)
            for (index, _, _), part in zip(turn, parts, strict=True):
                logits[index].append(part)
        if not self.heads:
            raise CannotPack("it has no attention that can be replaced")
        if problem := self.trial.difference([torch.cat(parts) for parts in logits]):
            raise CannotPack(problem)

    def aligned(self, target_modules: TargetModules) -> list[TargetModule]:
        """Those that get one row for each token, in order, so that each row's adapter is known.

        The head gets one for each token whose logits are wanted."""
        texts = [(index, 0, len(text)) for index, text in enumerate(self.trial.texts)]
        lengths = [end for _, _, end in texts]
        kinds = ("linear", "experts")
        candidates = [
            s
            for s in target_modules
            if (s.kind in kinds or s is target_modules.embed_tokens) and not s.refusal
        ]
        alone = [self._inputs(candidates, [text], [text[2] - 1]) for text in texts]
        together = self._inputs(candidates, texts, [lengths[0] - 1, sum(lengths) - 1])

        def is_aligned(site: TargetModule) -> bool:
            rows = len(texts) if site is target_modules.lm_head else sum(lengths)
            calls, *apart = (each[site.index] for each in (together, *alone))
            if not calls or any(len(own) != len(calls) for own in apart):
                return False
            joined = map(torch.cat, zip(*apart, strict=True))
            return all(
                len(a) == len(b) == rows and (a - b).norm() <= 1e-2 * b.norm()
                for a, b in zip(calls, joined, strict=True)
            )

        # An expert that happened to get every token here is no different from its neighbours.
        others = {pattern(site.name) for site in candidates if not is_aligned(site)}
        return [site for site in candidates if pattern(site.name) not in others]

    def _inputs(
        self,
        target_modules: list[TargetModule],
        chunks: list[tuple[int, int, int]],
        wanted: list[int],
    ) -> dict[int, list[Tensor]]:
        """By site, a few columns of what each call gets."""
        inputs: dict[int, list[Tensor]] = defaultdict(list)
        with ExitStack() as hooks:
            for site in target_modules:

                def note(layer: Any, args: Any, site: TargetModule = site) -> None:
                    rows = args[0].reshape(-1, 1 if site.kind == "embedding" else args[0].shape[-1])
                    inputs[site.index].append(rows[:, :16].to(torch.float32, copy=True))

                hooks.enter_context(layer_of(self.module, site).register_forward_pre_hook(note))
            self._run(chunks, wanted)
        return inputs

    def _run(self, chunks: list[tuple[int, int, int]], wanted: Sequence[int]) -> Tensor:
        spans = [
            TokenChunk(self.trial.texts[i][start:end], start, None, [[i]])
            for i, start, end in chunks
        ]
        backend, nothing, calls = (
            ReferenceBackend(WeightFormat(torch.float32)),
            torch.empty(0),
            count(),
        )
        ops = backend.eager_ops(0, nothing, nothing)(spans)

        def attend(qkv: Tensor, heads: AttentionConfig) -> Tensor:
            if (call := next(calls)) == len(self.heads):
                self.heads.append(heads)
                self._caches.append(torch.zeros(len(CUTS), backend.kv_block_shape(heads)[1]))
            if heads != self.heads[call]:
                raise CannotPack("its attention changes from pass to pass")
            return ops.attention(qkv.cpu(), heads, LayerCache(self._caches[call])).to(qkv.device)

        return packed_pass(self.module, spans, wanted, attend)
