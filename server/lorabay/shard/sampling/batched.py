"""The arithmetic of sampling, on a matrix of logits. What no row asks for is not computed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lorabay.ops.filters import OFF, FilterAndSample, SamplingFilters
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import LogitsRequest
from lorabay.shard.sampling import BIAS, LARGEST, avoided_tokens, draw
from lorabay.utils.memory import copy_to_device

_UNTOUCHED = SamplingParams()


class Picks(NamedTuple):
    """A row each. The scores and the candidates are empty unless some row reports them."""

    tokens: Tensor
    are_finite: Tensor
    logprobs: Tensor
    ranks: Tensor
    best_ids: Tensor
    best_logprobs: Tensor
    is_candidate: Tensor


def pick(
    logits: Tensor,
    predictions: Sequence[LogitsRequest],
    samples: Tensor,
    filter_and_sample: FilterAndSample,
) -> Picks:
    """`samples` are the last step's, which rows may refer to."""
    batch = _Batch(predictions, logits.device)
    sizes = [prediction.row.vocab_size for prediction in predictions]
    logits = logits[:, : max(sizes)]
    if min(sizes) < max(sizes):
        is_beyond = torch.arange(max(sizes), device=logits.device) >= batch.column(sizes)
        logits = logits.masked_fill(is_beyond, -torch.inf)

    adjusted = batch.restrict(batch.penalise(logits, samples))
    best, tokens = adjusted.max(dim=1, keepdim=True)
    are_finite = best.isfinite()
    if adjusted is not logits:
        are_finite &= logits.amax(dim=1, keepdim=True).isfinite()
    if any(sampling.temperature for sampling in batch.samplings):
        settings = batch.filters(logits.shape[1])
        adjusted, drawn = filter_and_sample(adjusted, best, settings)
        tokens = drawn.where(settings[:, :1] > 0, tokens)
    if not all(prediction.is_sampled for prediction in predictions):
        given = batch.column([-1 if p.is_sampled else p.row.tokens[p.position] for _, p in batch])
        tokens = given.where(given >= 0, tokens)
    # A failed row may take one more step, so it needs a token that exists.
    tokens = tokens * are_finite
    logprobs, ranks, best_ids, best = batch.score(logits, adjusted, tokens)
    has_candidates = any(prediction.row.scoring.returns_sampling_mask for prediction in predictions)
    is_candidate = adjusted.isfinite() if has_candidates else torch.empty(0)
    return Picks(
        tokens.flatten(), are_finite.flatten(), logprobs, ranks, best_ids, best, is_candidate
    )


class _Batch(list[tuple[SamplingParams, LogitsRequest]]):
    def __init__(self, predictions: Sequence[LogitsRequest], device: torch.device) -> None:
        self.samplings = [p.row.sampling if p.is_sampled else _UNTOUCHED for p in predictions]
        super().__init__(zip(self.samplings, predictions, strict=True))
        self._device = device

    def column(self, values: Sequence[float]) -> Tensor:
        return copy_to_device(torch.tensor(values), self._device)[:, None]

    def penalise(self, logits: Tensor, samples: Tensor) -> Tensor:
        """Biases and penalties, in vLLM's order."""
        if any(sampling.logit_bias for sampling in self.samplings):
            pairs = [np.frombuffer(sampling.logit_bias, BIAS) for sampling in self.samplings]
            amounts = self._upload(np.concatenate([pair["amount"] for pair in pairs]))
            places = self._places([pair["token"] for pair in pairs])
            logits = logits.index_put(places, logits[places] + amounts)

        penalties = [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s, _ in self
        ]
        if not any(map(any, penalties)):
            return logits
        histories = [p.row.tokens if any(penalties[i]) else [] for i, (_, p) in enumerate(self)]
        rows, ids = self._places(histories)
        places = rows, samples[(~ids).clamp(min=0)].where(ids < 0, ids)
        seen = logits[places]
        factors = self.column([repetition or 1.0 for repetition, _, _ in penalties])[rows, 0]
        seen = torch.where(seen < 0, seen * factors, seen / factors).clamp(-LARGEST, LARGEST)
        logits = logits.index_put(places, seen)

        starts = [0 if s.penalises_prompt else s.num_prompt_tokens for s in self.samplings]
        is_counted = [
            np.arange(len(ids)) >= start for ids, start in zip(histories, starts, strict=True)
        ]
        counts = logits.new_zeros(logits.shape)
        ones = self._upload(np.concatenate(is_counted)).float()
        counts.view(-1).index_add_(0, rows * logits.shape[1] + places[1], ones)
        frequency = [
            s.frequency_penalty / (p.position if s.penalises_prompt else 1) for s, p in self
        ]
        presence = [sampling.presence_penalty for sampling in self.samplings]
        return logits - counts * self.column(frequency) - (counts > 0) * self.column(presence)

    def restrict(self, logits: Tensor) -> Tensor:
        width = logits.shape[1]
        if any(
            masks := [
                (p.is_sampled and (p.row.mask or s.allowed_token_bitmask)) or b"" for s, p in self
            ]
        ):
            size = -(-width // 8)
            padded = [mask[:size].ljust(size, b"\0") if mask else b"\xff" * size for mask in masks]
            packed = self._upload(np.frombuffer(bytearray().join(padded), np.uint8))
            bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
            logits = logits.masked_fill(bits.view(len(self), -1)[:, :width] == 0, -torch.inf)
        avoided = [avoided_tokens(sampling, prediction.position) for sampling, prediction in self]
        if any(avoided):
            others = logits.index_put(self._places(avoided), logits.new_full((), -torch.inf))
            logits = others.where(others.amax(dim=1, keepdim=True).isfinite(), logits)
        return logits

    def filters(self, width: int) -> Tensor:
        def of(sampling: SamplingParams, position: int) -> SamplingFilters:
            return SamplingFilters(
                sampling.temperature,
                math.log(sampling.min_p) if sampling.min_p else -math.inf,
                sampling.top_k if 0 < sampling.top_k < width else OFF,
                sampling.top_p if sampling.HasField("top_p") else OFF,
                sampling.typical_p if sampling.HasField("typical_p") else OFF,
                draw(sampling.seed, position),
            )

        rows = [of(s, p.position) if s.temperature else SamplingFilters() for s, p in self]
        return self._upload(np.array(rows, np.float64))

    def score(self, raw: Tensor, adjusted: Tensor, tokens: Tensor) -> list[Tensor]:
        kinds = [p.row.scoring.mode if p.is_sampled else LogprobsParams.RAW for _, p in self]
        if not any(kinds):
            return [torch.empty(0)] * 4
        if LogprobsParams.PROCESSED in kinds:
            raw = adjusted.where(
                self.column([kind == LogprobsParams.PROCESSED for kind in kinds]), raw
            )
        logprobs = raw.log_softmax(dim=1)
        ranks = 1 + (raw > raw.gather(1, tokens)).sum(dim=1)
        count = min(max(p.row.scoring.num_top_logprobs for _, p in self), raw.shape[1])
        best, best_ids = logprobs.topk(count)
        return [logprobs.gather(1, tokens).flatten(), ranks, best_ids, best]

    def _places(self, tokens: Sequence[ArrayLike]) -> tuple[Tensor, Tensor]:
        """The rows and the columns of some tokens for each row."""
        columns = [np.asarray(ids, np.int64) for ids in tokens]
        rows = np.arange(len(self)).repeat([len(ids) for ids in columns])
        return self._upload(rows), self._upload(np.concatenate(columns))

    def _upload(self, array: ArrayLike) -> Tensor:
        return copy_to_device(torch.as_tensor(array), self._device)
