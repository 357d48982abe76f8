"""Runs the steps that the router plans."""

from array import array
from collections.abc import Callable, Iterable, Sequence

from lorabay.adapters.arena import Arena
from lorabay.adapters.packed import Layout
from lorabay.models.protocol import Chunk, Head, Runner
from lorabay.ops.patch import Reach
from lorabay.proto.shard_pb2 import BlockCopy, NewRow, RowResult, Step, StepResult
from lorabay.shard.rows import Prediction, RequestState
from lorabay.shard.sampling import Passes, Sampler

# A penalty takes memory for each token of its request. This bounds them in one pass of the head.
PENALISED_TOKENS = 1 << 19


class Engine:
    def __init__(
        self,
        *,
        runner: Runner,
        sampler: Sampler,
        arena: Arena,
        vocabulary_size: int,
        group_count: int,
        short_context: int | None,
        find_adapter: Callable[[int], tuple[int, Layout]],
    ) -> None:
        """`find_adapter` gives the slot and the layout for a handle."""
        self._runner, self._sampler, self._arena = runner, sampler, arena
        self._vocabulary_size, self._find_adapter = vocabulary_size, find_adapter
        self.group_count, self._short_context = group_count, short_context
        self._rows: dict[int, RequestState] = {}

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Starts a step. The next may be launched before this one's result is asked for."""
        for id in step.released:
            del self._rows[id]
        for new in step.started:
            self._rows[new.id] = self._start(new)
        for work in step.work:
            row = self._rows[work.id]
            row.mask = work.allowed
            for table, new_blocks in zip(row.blocks, work.new_blocks, strict=False):
                table += new_blocks.ids
        self._copy(step.restores)
        finish = self.compute([(self._rows[work.id], work.count) for work in step.work])
        self._copy(step.snapshots)
        return finish

    def compute(self, work: Sequence[tuple[RequestState, int]]) -> Callable[[], StepResult]:
        """Each row's next tokens, as many as its count."""
        result = StepResult()
        tasks = [(row, count, result.rows.add()) for row, count in work]
        if not tasks:
            return lambda: result
        # Neighbouring rows of one adapter read its weights once. All shards must reach the same
        # order, so it cannot be that of the slots, which each shard numbers for itself.
        order: dict[int | None, int] = {}
        tasks.sort(key=lambda task: order.setdefault(task[0].slot, len(order)))
        chunks, predictions, hidden_row = [], [], 0
        for row, count, row_result in tasks:
            start, end = row.computed, row.computed + count
            own = _predictions(row, start, end, hidden_row, row_result)
            tokens, wanted = list(row.tokens[start:end]), end + 1 - own[0].position if own else 0
            chunk = Chunk(tokens, start, row.slot, row.blocks, wanted, row.cache, reach=row.reach)
            chunk.rotary_shift = row.rotary_shift
            chunks.append(chunk)
            predictions += own
            row.computed, hidden_row = end, hidden_row + count
        with self._arena.exclusive():
            head = self._runner.forward(chunks)
            finish_sampling = self._sampler.launch(self._logits(head, predictions))

        def finish() -> StepResult:
            finish_sampling()
            for row, _, row_result in tasks:
                if row.cache.error:
                    row_result.error = row.cache.error
            return result

        return finish

    def _copy(self, copies: Iterable[BlockCopy]) -> None:
        for copy in copies:
            self._runner.copy_block(copy.group, copy.source, copy.target)

    def _start(self, new: NewRow) -> RequestState:
        slot, size, reach = None, self._vocabulary_size, Reach()
        if new.HasField("adapter"):
            slot, layout = self._find_adapter(new.adapter)
            size, reach = layout.vocabulary_size, layout.reach
        self._runner.widen(size)
        scored = len(new.tokens) if new.scoring.prompt else 0
        # An array is copied without being converted, which a penalty does at every step.
        tokens, short = array("q", new.tokens), self._short_context
        blocks = [list[int]() for _ in range(self.group_count)]
        shift = short if short and len(tokens) > short else 0
        return RequestState(
            tokens, new.cached, blocks, slot, size, new.sampling, new.scoring, scored, shift, reach
        )

    def _logits(self, head: Head, predictions: Sequence[Prediction]) -> Passes:
        longest = max((len(p.row.tokens) for p in predictions if _is_penalised(p)), default=1)
        count = min(self._runner.head_rows, max(PENALISED_TOKENS // longest, 1))
        for first in range(0, len(predictions), count):
            some = predictions[first : first + count]
            yield head([each.hidden_row for each in some], [each.row.slot for each in some]), some


def _is_penalised(prediction: Prediction) -> bool:
    sampling = prediction.row.sampling
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    return prediction.is_sampled and any(penalties)


def _predictions(
    row: RequestState, start: int, end: int, hidden_row: int, result: RowResult
) -> list[Prediction]:
    positions = [*range(start + 1, min(end + 1, row.scored_length))]
    positions += [end] if end == len(row.tokens) else []
    return [
        Prediction(
            hidden_row + position - 1 - start, row, position, position == len(row.tokens), result
        )
        for position in positions
    ]
