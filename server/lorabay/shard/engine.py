"""Runs the steps that the router plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lorabay.adapters.arena import Arena
from lorabay.memory import Region
from lorabay.models.decoder import Decoder
from lorabay.ops import Backend, Ops, Program, Span
from lorabay.proto.shard_pb2 import NewRow, RowResult, Sampling, Scoring, Step, StepResult
from lorabay.shard import sampler

# Logits are wide, so the head takes this many rows at a time.
HEAD_ROWS = 64


@dataclass(slots=True)
class Row:
    tokens: list[int]
    computed: int
    blocks: list[int]
    slot: int | None
    vocabulary_size: int
    sampling: Sampling
    scoring: Scoring
    scored_length: int  # of the prompt, where that is to be scored
    mask: bytes = b""  # the tokens that its grammar allows next


class _Prediction(NamedTuple):
    """Logits that a step needs: those for the token at `position`."""

    hidden_row: int
    row: Row
    position: int
    result: RowResult


class Engine:
    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        dtype: torch.dtype,
        arena: Arena,
        find_adapter: Callable[[int], tuple[int, int]],
        block_count: int,
        max_rows: int,
    ) -> None:
        """`find_adapter` gives the slot and the vocabulary size for a handle."""
        self._model, self._backend, self._arena = model, backend, arena
        self._find_adapter = find_adapter
        self._rows: dict[int, Row] = {}
        region, (_, elements) = Region(), backend.kv_block_shape(model.heads)
        self._selected = region.zeros((HEAD_ROWS, model.width), dtype)
        caches = [region.zeros((block_count, elements), dtype) for _ in model.blocks]
        self._body = self._capture(lambda ops: model.forward(ops, caches), max_rows)
        self._capture_head(model.vocabulary_size)

    def step(self, step: Step) -> StepResult:
        for id in step.released:
            del self._rows[id]
        for new in step.started:
            self._rows[new.id] = self._start(new)

        result = StepResult()
        work = [(self._rows[work.id], work, result.rows.add()) for work in step.work]
        # Neighbouring rows of one adapter read its weights once.
        work.sort(key=lambda item: -1 if item[0].slot is None else item[0].slot)
        spans, predictions, hidden_row = [], [], 0
        for row, task, row_result in work:
            if task.HasField("new_block"):
                row.blocks.append(task.new_block)
            start, end, row.mask = row.computed, row.computed + task.count, task.allowed
            spans.append(Span(row.tokens[start:end], start, row.slot, row.blocks))
            positions = [*range(start + 1, min(end + 1, row.scored_length))]
            positions += [end] if end == len(row.tokens) else []
            predictions += [
                _Prediction(hidden_row + position - 1 - start, row, position, row_result)
                for position in positions
            ]
            row.computed, hidden_row = end, hidden_row + task.count

        if spans:
            with self._arena.exclusive():
                hidden = self._body(spans)
                for first in range(0, len(predictions), HEAD_ROWS):
                    self._predict(hidden, predictions[first : first + HEAD_ROWS])
        return result

    def _start(self, new: NewRow) -> Row:
        slot, size = None, self._model.vocabulary_size
        if new.HasField("adapter"):
            slot, size = self._find_adapter(new.adapter)
        if size > self._head_width:
            self._capture_head(size)
        scored = len(new.tokens) if new.scoring.prompt else 0
        tokens, blocks = list(new.tokens), list(new.blocks)
        return Row(tokens, new.cached, blocks, slot, size, new.sampling, new.scoring, scored)

    def _predict(self, hidden: Tensor, predictions: Sequence[_Prediction]) -> None:
        indices = torch.tensor([prediction.hidden_row for prediction in predictions])
        torch.index_select(hidden, 0, indices, out=self._selected[: len(indices)])
        all_logits = self._head([Span([0], 0, row.slot, []) for _, row, _, _ in predictions])
        for (_, row, position, result), wide in zip(predictions, all_logits.numpy(), strict=True):
            logits = wide[: row.vocabulary_size]
            try:
                if position < len(row.tokens):
                    token = sampler.score(logits, row.tokens[position], row.scoring.alternatives)
                    result.prompt.append(token)
                else:
                    token = sampler.sample(logits, row.tokens, row.sampling, row.scoring, row.mask)
                    result.sampled.CopyFrom(token)
                    row.tokens.append(token.id)
            except sampler.NonFiniteLogits as error:
                result.error = str(error)

    def _capture_head(self, width: int) -> None:
        head, self._head_width = self._model.head, width
        self._head = self._capture(lambda ops: head(ops, self._selected, width), HEAD_ROWS)

    def _capture(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Program:
        return self._backend.capture(forward, max_rows, self._arena.memory, self._arena.table)
