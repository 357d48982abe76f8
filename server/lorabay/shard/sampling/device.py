"""The sampler for a GPU: all rows at once, and without waiting for the device.

It is also the reference for the CPU's, in `host.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorabay.memory import upload
from lorabay.ops import filters
from lorabay.ops.filters import FilterAndDraw
from lorabay.parallel import Group
from lorabay.proto.shard_pb2 import Scoring, Token
from lorabay.shard.rows import Prediction
from lorabay.shard.sampling import NON_FINITE, Passes
from lorabay.shard.sampling.batched import Picks, pick


@dataclass(frozen=True)
class DeviceSampler:
    samples: Tensor  # of the last step, where the next step's embedding finds them
    group: Group
    filter_and_draw: FilterAndDraw = filters.filter_and_draw

    def launch(self, passes: Passes) -> Callable[[], None]:
        device, tokens, answers = self.samples.device, [], []
        asked: list[Prediction] = []
        for logits, predictions in passes:
            picks = pick(logits, predictions, self.samples, self.filter_and_draw)
            # A sum on a GPU may round differently each time, and shards must not part ways.
            self.group.follow_first(picks.tokens)
            tokens.append(picks.tokens)
            asked += predictions
            answers.append((predictions, [part.to("cpu", non_blocking=True) for part in picks]))
        if sampled := [index for index, prediction in enumerate(asked) if prediction.is_sampled]:
            self.samples[: len(sampled)] = torch.cat(tokens)[upload(torch.tensor(sampled), device)]
        for place, index in enumerate(sampled):
            asked[index].row.tokens.append(~place)
        (arrived := torch.get_device_module(device).Event()).record()

        def finish() -> None:
            arrived.synchronize()
            for predictions, parts in answers:
                _report(predictions, Picks(*parts))

        return finish


def _report(predictions: Sequence[Prediction], picks: Picks) -> None:
    ids, are_finite, logprobs, ranks, best_ids, best_logprobs = (
        part.tolist() for part in picks[:-1]
    )
    for index, (_, row, position, is_sampled, result) in enumerate(predictions):
        if is_sampled:
            row.tokens[position] = ids[index]
        if not are_finite[index]:
            result.error = NON_FINITE
            continue
        token = result.sampled if is_sampled else result.prompt.add()
        token.SetInParent()
        token.id = ids[index]
        if is_sampled and row.scoring.candidates:
            is_candidate = picks.is_candidate[index, : row.vocabulary_size].numpy()
            token.candidates = np.packbits(is_candidate, bitorder="little").tobytes()
        if not is_sampled or row.scoring.output != Scoring.NONE:
            token.logprob, token.rank = logprobs[index], ranks[index]
            count = min(row.scoring.alternatives, row.vocabulary_size)
            token.alternatives.extend(
                Token(id=best_ids[index][n], logprob=best_logprobs[index][n], rank=n + 1)
                for n in range(count)
            )
