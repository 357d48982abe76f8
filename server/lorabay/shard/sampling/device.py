"""The sampler for a GPU: all rows at once, and without waiting for the device.

It is also the reference for the CPU's, in `host.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorabay.ops import filters
from lorabay.ops.filters import FilterAndSample
from lorabay.proto.shard_pb2 import LogprobsParams, Token
from lorabay.shard.batch import LogitsRequest
from lorabay.shard.sampling import NON_FINITE, Passes
from lorabay.shard.sampling.batched import Picks, pick
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import copy_to_device


@dataclass(frozen=True)
class DeviceSampler:
    samples: Tensor  # of the last step, where the next step's embedding finds them
    group: TensorParallelGroup
    filter_and_sample: FilterAndSample = filters.filter_and_sample

    def launch(self, passes: Passes) -> Callable[[], None]:
        device, tokens, answers = self.samples.device, [], []
        asked: list[LogitsRequest] = []
        for logits, predictions in passes:
            picks = pick(logits, predictions, self.samples, self.filter_and_sample)
            # A sum on a GPU may round differently each time, and shards must not part ways.
            self.group.broadcast_from_first(picks.tokens)
            tokens.append(picks.tokens)
            asked += predictions
            answers.append((predictions, [part.to("cpu", non_blocking=True) for part in picks]))
        if sampled := [index for index, prediction in enumerate(asked) if prediction.is_sampled]:
            self.samples[: len(sampled)] = torch.cat(tokens)[
                copy_to_device(torch.tensor(sampled), device)
            ]
        for place, index in enumerate(sampled):
            asked[index].row.tokens.append(~place)
        (arrived := torch.get_device_module(device).Event()).record()

        def finish() -> None:
            arrived.synchronize()
            for predictions, parts in answers:
                _report(predictions, Picks(*parts))

        return finish


def _report(predictions: Sequence[LogitsRequest], picks: Picks) -> None:
    ids, are_finite, logprobs, ranks, best_ids, best_logprobs = (
        part.tolist() for part in picks[:-1]
    )
    for index, (_, row, position, is_sampled, result) in enumerate(predictions):
        if is_sampled:
            row.tokens[position] = ids[index]
        if not are_finite[index]:
            result.error = NON_FINITE
            continue
        token = result.sampled if is_sampled else result.prompt_logprobs.add()
        token.SetInParent()
        token.id = ids[index]
        if is_sampled and row.scoring.returns_sampling_mask:
            is_candidate = picks.is_candidate[index, : row.vocab_size].numpy()
            token.sampling_mask = np.packbits(is_candidate, bitorder="little").tobytes()
        if not is_sampled or row.scoring.mode != LogprobsParams.NONE:
            token.logprob, token.rank = logprobs[index], ranks[index]
            count = min(row.scoring.num_top_logprobs, row.vocab_size)
            token.top_logprobs.extend(
                Token(id=best_ids[index][n], logprob=best_logprobs[index][n], rank=n + 1)
                for n in range(count)
            )
