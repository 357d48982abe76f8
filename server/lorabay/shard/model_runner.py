"""Runs the steps that the router plans."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.packed import AdapterLayout
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import BoundModel, ComputeLogits, ForwardOutput, RequestChunk
from lorabay.multimodal.inputs import ImageInput
from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import BlockCopy, NewRequest, RequestOutput, Step, StepResult
from lorabay.shard import spec_decode
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.shard.pooler import Pooler, PoolingState
from lorabay.shard.sampling import NON_FINITE, Passes, Sampler

# A penalty takes memory for each token of its request. This bounds them in one pass of the head.
PENALISED_TOKENS = 1 << 19


class ModelRunner:
    def __init__(
        self,
        *,
        runner: BoundModel,
        sampler: Sampler,
        arena: AdapterPool,
        target_modules: TargetModules,
        group_count: int,
        longrope_threshold: int | None,
        find_adapter: Callable[[int], tuple[int, AdapterLayout]],
    ) -> None:
        """`find_adapter` gives the slot and the layout for a handle."""
        self._runner, self._sampler, self._arena = runner, sampler, arena
        self._target_modules, self._pooler, self._find_adapter = (
            target_modules,
            Pooler(target_modules, arena),
            find_adapter,
        )
        self.group_count, self._short_context = group_count, longrope_threshold
        self._rows: dict[int, RequestState] = {}

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Starts a step. The next may be launched before this one's result is asked for."""
        for id in step.finished_request_ids:
            del self._rows[id]
        for new in step.new_requests:
            self._rows[new.id] = self._start(new)
        for work in step.scheduled_requests:
            row = self._rows[work.id]
            row.mask, row.draft = (
                work.grammar_bitmask,
                [*zip(work.draft_token_ids, work.draft_grammar_bitmasks, strict=True)],
            )
            for table, new_block_ids in zip(row.blocks, work.new_block_ids, strict=False):
                table += new_block_ids.ids
        self._copy(step.state_restores)
        finish = self.compute(
            [(self._rows[work.id], work.num_tokens) for work in step.scheduled_requests]
        )
        self._copy(step.state_snapshots)
        return finish

    def compute(self, work: Sequence[tuple[RequestState, int]]) -> Callable[[], StepResult]:
        """Each row's next tokens, as many as its count."""
        result = StepResult()
        tasks = [(row, count, result.outputs.add()) for row, count in work]
        if not tasks:
            return lambda: result
        # Neighbouring rows of one adapter read its weights once. All shards must reach the same
        # order, so it cannot be that of the slots, which each shard numbers for itself.
        order: dict[int | None, int] = {}
        tasks.sort(key=lambda task: order.setdefault(task[0].slot_at(task[0].computed), len(order)))
        chunks, predictions, verified, hidden_row = [], [], [], 0
        for row, count, row_result in tasks:
            start, end = row.computed, row.computed + count
            own = _predictions(row, start, end, hidden_row, row_result)
            if row.draft:
                verified.append(
                    (row, row_result, ahead := spec_decode.predictions(row, hidden_row + count))
                )
                own += ahead
            tokens = [*row.tokens[start:end], *(token for token, _ in row.draft)]
            wanted = start + len(tokens) + 1 - own[0].position if own else 0
            chunk = RequestChunk(
                tokens, start, row.slot_at(start), row.blocks, wanted, row.cache, row.images
            )
            chunk.rotary_shift, chunk.active_modules = row.rotary_shift, row.active_modules
            chunk.pair_start = row.pooled.pair_start if row.pooled else None
            chunks.append(chunk)
            predictions += own
            row.computed, hidden_row = end, hidden_row + len(tokens)
        with self._arena.locked():
            output = self._runner.forward(chunks)
            answers = list(self._pool(tasks, chunks, output))
            finish_sampling = self._sampler.launch(self._logits(output.compute_logits, predictions))

        def finish() -> StepResult:
            finish_sampling()
            for each in verified:
                spec_decode.accept(*each)
            for row_result, answer in answers:
                if np.isfinite(values := answer.cpu().numpy()).all():
                    row_result.pooler_output = values.tobytes()
                else:
                    row_result.error = NON_FINITE
            for row, _, row_result in tasks:
                if row.cache.error:
                    row_result.error = row.cache.error
            return result

        return finish

    def _pool(
        self,
        tasks: Sequence[tuple[RequestState, int, RequestOutput]],
        chunks: Sequence[RequestChunk],
        output: ForwardOutput,
    ) -> Iterator[tuple[RequestOutput, Tensor]]:
        """Yields the answers that are complete."""
        first_row = 0
        for (row, _, result), chunk in zip(tasks, chunks, strict=True):
            if row.pooled:
                self._pooler.add(row.pooled, chunk, output, first_row)
                if row.computed == len(row.tokens):
                    yield result, self._pooler.finish(row.pooled, chunk.slot)
            first_row += len(chunk.tokens)

    def _copy(self, copies: Iterable[BlockCopy]) -> None:
        for copy in copies:
            self._runner.copy_block(copy.group, copy.source, copy.target)

    def _start(self, new: NewRequest) -> RequestState:
        slot, size, reach, task = (
            None,
            self._target_modules.vocab_size,
            ActiveModules(),
            self._target_modules.task,
        )
        if new.HasField("adapter"):
            slot, layout = self._find_adapter(new.adapter)
            size, reach, task = layout.vocab_size, layout.active_modules, layout.task or task
        self._runner.grow_vocabulary(size)
        scored = len(new.token_ids) if new.logprobs_params.prompt_logprobs else 0
        # An array is copied without being converted, which a penalty does at every step.
        tokens, short = array("q", new.token_ids), self._short_context
        blocks = [list[int]() for _ in range(self.group_count)]
        shift = short if short and len(tokens) > short else 0
        return RequestState(
            *(
                tokens,
                new.num_cached_tokens,
                blocks,
                slot,
                size,
                new.sampling_params,
                new.logprobs_params,
                scored,
                shift,
                reach,
            ),
            adapter_start=new.adapter_start,
            images=[ImageInput.of(image, tokens) for image in new.images],
            pooled=PoolingState(new.pooling_params, task)
            if new.HasField("pooling_params")
            else None,
        )

    def _logits(self, head: ComputeLogits, predictions: Sequence[LogitsRequest]) -> Passes:
        longest = max((len(p.row.tokens) for p in predictions if _is_penalised(p)), default=1)
        count = min(self._runner.max_logits_rows, max(PENALISED_TOKENS // longest, 1))
        for first in range(0, len(predictions), count):
            some = predictions[first : first + count]
            slots = [each.row.slot_at(each.position - 1) for each in some]
            yield head([each.hidden_row for each in some], slots), some


def _is_penalised(prediction: LogitsRequest) -> bool:
    sampling = prediction.row.sampling
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    return prediction.is_sampled and any(penalties)


def _predictions(
    row: RequestState, start: int, end: int, hidden_row: int, result: RequestOutput
) -> list[LogitsRequest]:
    positions = [*range(start + 1, min(end + 1, row.scored_length))]
    positions += [end] if end == len(row.tokens) and not row.pooled else []
    return [
        LogitsRequest(
            hidden_row + position - 1 - start, row, position, position == len(row.tokens), result
        )
        for position in positions
    ]
