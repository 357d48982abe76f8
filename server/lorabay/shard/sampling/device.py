"""The sampler for a GPU, which samples all rows at once and does not wait for the device.

It is also the reference for the CPU's sampler in `host.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorabay.ops import filters
from lorabay.ops.filters import FilterAndSample
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard.batch import LogitsRequest
from lorabay.shard.sampling import SampledToken, SamplerOutput
from lorabay.shard.sampling.batched import SampleTensors, sample_batch
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import copy_to_device


class DeviceSamples(NamedTuple):
    """The samples from one chunk of logits."""

    logits_requests: Sequence[LogitsRequest]
    token_ids: Tensor  # on the device
    host_copy: SampleTensors  # valid once the device has caught up


@dataclass(frozen=True)
class DeviceSampler:
    last_samples: Tensor  # the last step's tokens, which the placeholders index
    group: TensorParallelGroup
    filter_and_sample: FilterAndSample = filters.filter_and_sample

    def sample(self, logits: Tensor, logits_requests: Sequence[LogitsRequest]) -> DeviceSamples:
        tensors = sample_batch(logits, logits_requests, self.last_samples, self.filter_and_sample)
        # A sum on a GPU may round differently each time, and the shards must not diverge.
        self.group.broadcast_from_first(tensors.token_ids)
        host_copy = SampleTensors._make(tensor.to("cpu", non_blocking=True) for tensor in tensors)
        return DeviceSamples(logits_requests, tensors.token_ids, host_copy)

    def collect(self, chunks: Sequence[DeviceSamples]) -> SamplerOutput:
        """Replaces `last_samples`, which the penalties of every chunk had to read first."""
        device = self.last_samples.device
        logits_requests = [wanted for chunk in chunks for wanted in chunk.logits_requests]
        sampled_rows = [row for row, wanted in enumerate(logits_requests) if wanted.is_sampled]
        if sampled_rows:
            token_ids = torch.cat([chunk.token_ids for chunk in chunks])
            rows = copy_to_device(torch.tensor(sampled_rows), device)
            self.last_samples[: len(sampled_rows)] = token_ids[rows]
        placeholders = [0] * len(logits_requests)
        for index, row in enumerate(sampled_rows):
            placeholders[row] = ~index
        copied = torch.get_device_module(device).Event()
        copied.record()

        def wait() -> list[SampledToken | None]:
            copied.synchronize()
            return [token for chunk in chunks for token in _read_tokens(chunk)]

        return SamplerOutput(placeholders, wait)


def _read_tokens(samples: DeviceSamples) -> list[SampledToken | None]:
    tensors = samples.host_copy
    token_ids = tensors.token_ids.tolist()
    is_finite = tensors.is_finite.tolist()
    logprobs = tensors.logprobs.tolist()
    ranks = tensors.ranks.tolist()
    top_token_ids = tensors.top_token_ids.tolist()
    top_logprobs = tensors.top_logprobs.tolist()
    tokens: list[SampledToken | None] = []
    for row, wanted in enumerate(samples.logits_requests):
        if not is_finite[row]:
            tokens.append(None)
            continue
        vocab_size = wanted.request.vocab_size
        params = wanted.request.logprobs_params
        sampling_mask = b""
        if wanted.is_sampled and params.returns_sampling_mask:
            bits = tensors.sampling_mask[row, :vocab_size].numpy()
            sampling_mask = np.packbits(bits, bitorder="little").tobytes()
        if wanted.is_sampled and params.mode == LogprobsParams.NONE:
            tokens.append(SampledToken(token_ids[row], 0.0, 0, (), sampling_mask))
            continue
        count = min(params.num_top_logprobs, vocab_size)
        top = list(zip(top_token_ids[row][:count], top_logprobs[row][:count], strict=True))
        tokens.append(SampledToken(token_ids[row], logprobs[row], ranks[row], top, sampling_mask))
    return tokens
