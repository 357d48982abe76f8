"""Samples from a matrix of logits in PyTorch, and skips each stage that no row needs."""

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
from lorabay.shard.sampling import LOGIT_BIAS_DTYPE, suppressed_token_ids, uniform
from lorabay.utils.memory import copy_to_device

_MAX_LOGIT = float(np.finfo(np.float32).max / 2)
_NO_SAMPLING = SamplingParams()  # for the rows that only give a prompt token's logprob


class SampleTensors(NamedTuple):
    """Each has an entry for each row of logits. The last five are empty unless a row wants them."""

    token_ids: Tensor
    is_finite: Tensor
    logprobs: Tensor
    ranks: Tensor
    top_token_ids: Tensor
    top_logprobs: Tensor
    sampling_mask: Tensor


def sample_batch(
    logits: Tensor,
    logits_requests: Sequence[LogitsRequest],
    last_samples: Tensor,
    filter_and_sample: FilterAndSample,
) -> SampleTensors:
    """Samples each row. `last_samples` holds the tokens that placeholders stand for."""
    batch = _SamplingBatch(logits_requests, logits.device)
    raw = batch.limit_to_vocabularies(logits)
    processed = batch.apply_logit_bias(raw)  # in vLLM's order
    processed = batch.apply_penalties(processed, last_samples)
    processed = batch.apply_bitmasks(processed)
    processed = batch.suppress_tokens(processed)

    max_logits, token_ids = processed.max(dim=1, keepdim=True)
    is_finite = max_logits.isfinite()
    if processed is not raw:
        is_finite &= raw.amax(dim=1, keepdim=True).isfinite()
    if any(params.temperature for params in batch.params):
        filters = batch.filters(raw.shape[1])
        processed, random_ids = filter_and_sample(processed, max_logits, filters)
        temperatures = filters[:, :1]
        token_ids = random_ids.where(temperatures > 0, token_ids)
    token_ids = batch.keep_prompt_tokens(token_ids)
    # A failed request may take one more step, so it needs a token that exists.
    token_ids = token_ids * is_finite

    logprobs, ranks, top_token_ids, top_logprobs = batch.logprobs(raw, processed, token_ids)
    wants_mask = any(
        wanted.request.logprobs_params.returns_sampling_mask for wanted in logits_requests
    )
    return SampleTensors(
        token_ids=token_ids.flatten(),
        is_finite=is_finite.flatten(),
        logprobs=logprobs,
        ranks=ranks,
        top_token_ids=top_token_ids,
        top_logprobs=top_logprobs,
        sampling_mask=processed.isfinite() if wants_mask else torch.empty(0),
    )


class _SamplingBatch:
    """Applies each row's parameters. A method that no row needs returns its input unchanged."""

    def __init__(self, logits_requests: Sequence[LogitsRequest], device: torch.device) -> None:
        self.params = [
            wanted.request.sampling_params if wanted.is_sampled else _NO_SAMPLING
            for wanted in logits_requests
        ]
        self._requests = logits_requests
        self._rows = list(zip(logits_requests, self.params, strict=True))
        self._device = device

    def limit_to_vocabularies(self, logits: Tensor) -> Tensor:
        """Masks the tokens that only other rows' adapters have added."""
        sizes = [wanted.request.vocab_size for wanted in self._requests]
        logits = logits[:, : max(sizes)]
        if min(sizes) == max(sizes):
            return logits
        is_beyond = torch.arange(max(sizes), device=self._device) >= self._column(sizes)
        return logits.masked_fill(is_beyond, -torch.inf)

    def apply_logit_bias(self, logits: Tensor) -> Tensor:
        if not any(params.logit_bias for params in self.params):
            return logits
        biases = [np.frombuffer(params.logit_bias, LOGIT_BIAS_DTYPE) for params in self.params]
        amounts = self._upload(np.concatenate([bias["amount"] for bias in biases]))
        indices = self._indices([bias["token"] for bias in biases])
        return logits.index_put(indices, logits[indices] + amounts)

    def apply_penalties(self, logits: Tensor, last_samples: Tensor) -> Tensor:
        is_penalised = [
            wanted.is_sampled and wanted.request.has_penalties for wanted in self._requests
        ]
        if not any(is_penalised):
            return logits
        histories: list[Sequence[int]] = [
            wanted.previous_token_ids() if has_penalties else []
            for wanted, has_penalties in zip(self._requests, is_penalised, strict=True)
        ]
        rows, token_ids = self._indices(histories)
        is_placeholder = token_ids < 0
        token_ids = last_samples[(~token_ids).clamp(min=0)].where(is_placeholder, token_ids)

        repetition = self._column([params.repetition_penalty or 1.0 for params in self.params])
        factors = repetition[rows, 0]
        seen = logits[rows, token_ids]
        seen = torch.where(seen < 0, seen * factors, seen / factors).clamp(-_MAX_LOGIT, _MAX_LOGIT)
        logits = logits.index_put((rows, token_ids), seen)

        # OpenAI counts only output tokens. LoRAX counts the prompt too, and divides by the length.
        is_counted = []
        frequency = []
        for history, (wanted, params) in zip(histories, self._rows, strict=True):
            first_counted = 0 if params.penalises_prompt else params.num_prompt_tokens
            is_counted.append(np.arange(len(history)) >= first_counted)
            divisor = wanted.position if params.penalises_prompt else 1
            frequency.append(params.frequency_penalty / divisor)
        presence = [params.presence_penalty for params in self.params]
        counts = logits.new_zeros(logits.shape)
        increments = self._upload(np.concatenate(is_counted)).float()
        counts.view(-1).index_add_(0, rows * logits.shape[1] + token_ids, increments)
        return logits - counts * self._column(frequency) - (counts > 0) * self._column(presence)

    def apply_bitmasks(self, logits: Tensor) -> Tensor:
        """Masks the tokens that a row's grammar, or else its `allowed_token_ids`, rules out."""
        masks = [
            wanted.grammar_bitmask or params.allowed_token_bitmask for wanted, params in self._rows
        ]
        if not any(masks):
            return logits
        num_rows, width = logits.shape
        size = -(-width // 8)
        padded = [mask[:size].ljust(size, b"\0") if mask else b"\xff" * size for mask in masks]
        packed = self._upload(np.frombuffer(bytearray().join(padded), np.uint8))
        bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
        return logits.masked_fill(bits.view(num_rows, -1)[:, :width] == 0, -torch.inf)

    def suppress_tokens(self, logits: Tensor) -> Tensor:
        """Masks a row's suppressed tokens, unless that leaves it none."""
        suppressed = [
            suppressed_token_ids(params, wanted.position) for wanted, params in self._rows
        ]
        if not any(suppressed):
            return logits
        masked = logits.index_put(self._indices(suppressed), logits.new_full((), -torch.inf))
        return masked.where(masked.amax(dim=1, keepdim=True).isfinite(), logits)

    def filters(self, width: int) -> Tensor:
        """Returns the `SamplingFilters` of each row, as a matrix."""
        rows = [
            _filters(params, wanted.position, width) if params.temperature else SamplingFilters()
            for wanted, params in self._rows
        ]
        return self._upload(np.array(rows, np.float64))

    def keep_prompt_tokens(self, token_ids: Tensor) -> Tensor:
        """Puts the prompt's token in each row that is not sampled."""
        if all(wanted.is_sampled for wanted in self._requests):
            return token_ids
        by_row = [
            -1 if wanted.is_sampled else wanted.request.token_ids[wanted.position]
            for wanted in self._requests
        ]
        prompt_ids = self._column(by_row)
        return prompt_ids.where(prompt_ids >= 0, token_ids)

    def logprobs(self, raw: Tensor, processed: Tensor, token_ids: Tensor) -> list[Tensor]:
        """Returns the tokens' logprobs and ranks, and the most likely tokens with theirs."""
        modes = [
            wanted.request.logprobs_params.mode if wanted.is_sampled else LogprobsParams.RAW
            for wanted in self._requests
        ]
        if not any(modes):
            return [torch.empty(0)] * 4
        logits = raw
        if LogprobsParams.PROCESSED in modes:
            is_processed = self._column([mode == LogprobsParams.PROCESSED for mode in modes])
            logits = processed.where(is_processed, raw)
        logprobs = logits.log_softmax(dim=1)
        ranks = 1 + (logits > logits.gather(1, token_ids)).sum(dim=1)
        count = max(wanted.request.logprobs_params.num_top_logprobs for wanted in self._requests)
        top_logprobs, top_token_ids = logprobs.topk(min(count, logits.shape[1]))
        return [logprobs.gather(1, token_ids).flatten(), ranks, top_token_ids, top_logprobs]

    def _indices(self, token_ids_by_row: Sequence[ArrayLike]) -> tuple[Tensor, Tensor]:
        """Returns the row and the column of each of these tokens in the logits."""
        columns = [np.asarray(token_ids, np.int64) for token_ids in token_ids_by_row]
        rows = np.arange(len(columns)).repeat([len(token_ids) for token_ids in columns])
        return self._upload(rows), self._upload(np.concatenate(columns))

    def _column(self, values: Sequence[float]) -> Tensor:
        return copy_to_device(torch.tensor(values), self._device)[:, None]

    def _upload(self, array: ArrayLike) -> Tensor:
        return copy_to_device(torch.as_tensor(array), self._device)


def _filters(params: SamplingParams, position: int, width: int) -> SamplingFilters:
    return SamplingFilters(
        temperature=params.temperature,
        log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
        top_k=params.top_k if 0 < params.top_k < width else OFF,
        top_p=params.top_p if params.HasField("top_p") else OFF,
        typical_p=params.typical_p if params.HasField("typical_p") else OFF,
        draw=uniform(params.seed, position),
    )
