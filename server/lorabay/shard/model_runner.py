"""Runs the steps that the router schedules.

A step flows one way: prepare, forward, compute logits, sample, commit. Each stage returns what it
makes, and only `commit` writes a request's tokens and the step's result.

On a GPU no stage waits for the device, so the next step can be launched while this one runs. The
sampled tokens stay on the device, where the next step's embedding reads them. Until they reach the
host, a request holds a placeholder. A grammar's bitmask depends on such a token, so it may follow
its step, which then waits for it between computing the logits and sampling.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.packed import AdapterLayout
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import BoundModel, ForwardOutput, RequestChunk
from lorabay.multimodal.inputs import ImageInput
from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import BlockCopy, NewRequest, RequestOutput, Step, StepResult, Token
from lorabay.shard import spec_decode
from lorabay.shard.batch import Batch, LogitsRequest, RequestState, ScheduledTokens
from lorabay.shard.pooler import PooledChunk, Pooler, PoolingState
from lorabay.shard.sampling import SampledToken, Sampler, SamplerOutput

NON_FINITE = "the model's output is not finite; are the adapter's weights too large?"
# A penalty takes memory for each token of its request. This bounds them in one chunk of logits.
PENALISED_TOKENS = 1 << 19

# Waits for a launched step, and returns its result. It must be called once, in the steps' order.
PendingResult = Callable[[], StepResult]
# Waits for the grammar bitmasks that follow a step, and returns them by request id.
ReceiveBitmasks = Callable[[], Mapping[int, bytes]]


class ModelRunner:
    """Keeps the running requests, and takes them through the model one step at a time."""

    def __init__(
        self,
        *,
        model: BoundModel,
        sampler: Sampler[Any],
        adapter_pool: AdapterPool,
        target_modules: TargetModules,
        num_cache_groups: int,
        longrope_threshold: int | None,
        find_adapter: Callable[[int], tuple[int, AdapterLayout]],
    ) -> None:
        """`find_adapter` returns the slot and the layout of the resident adapter with a handle."""
        self.model = model
        self.num_cache_groups = num_cache_groups
        self._sampler = sampler
        self._pooler = Pooler(model, target_modules, adapter_pool)
        self._adapter_pool = adapter_pool
        self._target_modules = target_modules
        self._longrope_threshold = longrope_threshold
        self._find_adapter = find_adapter
        self._requests: dict[int, RequestState] = {}

    def launch(self, step: Step, receive_bitmasks: ReceiveBitmasks = dict) -> PendingResult:
        """Starts a step. The next may be launched before this one's result is asked for."""
        scheduled = self._update_requests(step)
        self._copy_blocks(step.state_restores)
        pending_result = (
            self.execute(scheduled, receive_bitmasks) if scheduled else lambda: StepResult()
        )
        self._copy_blocks(step.state_snapshots)
        return pending_result

    def execute(
        self, scheduled: Sequence[ScheduledTokens], receive_bitmasks: ReceiveBitmasks = dict
    ) -> PendingResult:
        """Runs the model on the scheduled tokens, and samples from it or pools its output."""
        batch = self.prepare(scheduled)
        with self._adapter_pool.locked():
            output = self.model.forward(batch.chunks)
            pooled = self.pool(batch, output)
            # Logits are as wide as the vocabulary, so only one chunk of them exists at a time.
            samples = []
            for rows in self._split_logits_requests(batch):
                logits = self.compute_logits(batch, output, batch.logits_requests[rows])
                if batch.lacks_bitmask and rows.start == 0:
                    with self._adapter_pool.unlocked():
                        batch = batch.with_bitmasks(receive_bitmasks())
                samples.append(self._sampler.sample(logits, batch.logits_requests[rows]))
            sampler_output = self._sampler.collect(samples)
        return self.commit(batch, sampler_output, pooled, output.errors)

    def prepare(self, scheduled: Sequence[ScheduledTokens]) -> Batch:
        """Lays out the model's input, and lists the logits that the step needs."""
        output_indices = _group_by_adapter(scheduled)
        scheduled = [scheduled[index] for index in output_indices]
        chunks = []
        logits_requests: list[LogitsRequest] = []
        first_row = 0
        for batch_index, tokens in enumerate(scheduled):
            wanted = _logits_requests(tokens, batch_index, first_row)
            chunk = _chunk(tokens, wanted)
            chunks.append(chunk)
            logits_requests += wanted
            first_row += len(chunk.tokens)
        lacks_bitmask = {index for index, tokens in enumerate(scheduled) if tokens.awaits_bitmask}
        return Batch(scheduled, chunks, output_indices, logits_requests, lacks_bitmask)

    def pool(self, batch: Batch, output: ForwardOutput) -> dict[int, PooledChunk]:
        """Pools the chunks of embedding and classification requests, by their batch index."""
        pooled = {}
        first_row = 0
        for batch_index, chunk in enumerate(batch.chunks):
            request = batch.scheduled[batch_index].request
            if request.pooling:
                is_last = chunk.start + len(chunk.tokens) == len(request.token_ids)
                pooled[batch_index] = self._pooler.pool(
                    request.pooling, chunk, output, first_row, is_last
                )
            first_row += len(chunk.tokens)
        return pooled

    def compute_logits(
        self, batch: Batch, output: ForwardOutput, logits_requests: Sequence[LogitsRequest]
    ) -> Tensor:
        """Applies the LM head to some rows of the forward pass, each with its own adapter."""
        rows = [wanted.hidden_row for wanted in logits_requests]
        chunks = [batch.chunks[wanted.batch_index] for wanted in logits_requests]
        return self.model.compute_logits(output, rows, chunks)

    def commit(
        self,
        batch: Batch,
        sampler_output: SamplerOutput,
        pooled: Mapping[int, PooledChunk],
        errors: Mapping[int, str],
    ) -> PendingResult:
        """Writes what the next step needs now, and the rest when the result is asked for."""
        discarded = batch.lacks_bitmask
        for batch_index, tokens in enumerate(batch.scheduled):
            if batch_index not in discarded:
                tokens.request.num_computed_tokens += tokens.num_tokens
        # A request that has failed also gets a token, as it may take one more step.
        for wanted, token_id in zip(batch.logits_requests, sampler_output.token_ids, strict=True):
            if (
                wanted.is_sampled
                and not wanted.draft_token_ids
                and wanted.batch_index not in discarded
            ):
                wanted.request.token_ids.append(token_id)
        for batch_index, pooled_chunk in pooled.items():
            pooling = batch.scheduled[batch_index].request.pooling
            if pooling and pooled_chunk.part is not None:
                pooling.parts.append(pooled_chunk.part)
        return partial(_commit_result, batch, sampler_output, pooled, errors)

    def _split_logits_requests(self, batch: Batch) -> list[slice]:
        """Divides the step's logits into chunks that fit the head's and the sampler's memory."""
        longest_penalised = 1
        for wanted in batch.logits_requests:
            if wanted.request.has_penalties and wanted.is_sampled:
                longest_penalised = max(longest_penalised, wanted.position)
        size = min(self.model.max_logits_rows, max(PENALISED_TOKENS // longest_penalised, 1))
        starts = range(0, len(batch.logits_requests), size)
        return [slice(start, start + size) for start in starts]

    def _update_requests(self, step: Step) -> list[ScheduledTokens]:
        """Drops finished requests, adds new ones, and extends the block tables."""
        for request_id in step.finished_request_ids:
            del self._requests[request_id]
        for new in step.new_requests:
            self._requests[new.id] = self._new_request(new)
        scheduled = []
        for entry in step.scheduled_requests:
            request = self._requests[entry.id]
            if new_block_ids := entry.new_block_ids:
                for block_table, block_ids in zip(request.block_tables, new_block_ids, strict=True):
                    block_table += block_ids.ids
            draft = entry.draft_token_ids or ()
            draft_bitmasks = entry.draft_grammar_bitmasks if draft else ()
            scheduled.append(
                ScheduledTokens(
                    request,
                    entry.num_tokens,
                    entry.grammar_bitmask,
                    draft,
                    draft_bitmasks,
                    entry.awaits_bitmask,
                )
            )
        return scheduled

    def _new_request(self, new: NewRequest) -> RequestState:
        adapter_slot = None
        vocab_size = self._target_modules.vocab_size
        active_modules = ActiveModules()
        task = self._target_modules.task
        if new.HasField("adapter"):
            adapter_slot, layout = self._find_adapter(new.adapter)
            vocab_size = layout.vocab_size
            active_modules = layout.active_modules
            task = layout.task or task
        self.model.grow_vocabulary(vocab_size)

        token_ids = array("q", new.token_ids)
        threshold = self._longrope_threshold
        is_pooled = new.HasField("pooling_params")
        return RequestState(
            id=new.id,
            token_ids=token_ids,
            num_computed_tokens=new.num_cached_tokens,
            block_tables=[[] for _ in range(self.num_cache_groups)],
            vocab_size=vocab_size,
            sampling_params=new.sampling_params,
            logprobs_params=new.logprobs_params,
            prompt_logprobs_end=len(token_ids) if new.logprobs_params.prompt_logprobs else 0,
            adapter_slot=adapter_slot,
            adapter_start=new.adapter_start,
            active_modules=active_modules,
            rotary_shift=threshold if threshold and len(token_ids) > threshold else 0,
            images=[ImageInput.from_proto(image, token_ids) for image in new.images],
            pooling=PoolingState(new.pooling_params, task) if is_pooled else None,
        )

    def _copy_blocks(self, copies: Iterable[BlockCopy]) -> None:
        for copy in copies:
            self.model.copy_block(copy.group, copy.source, copy.target)


# The parts of `prepare`.


def _group_by_adapter(scheduled: Sequence[ScheduledTokens]) -> list[int]:
    """Orders the requests so that those of one adapter are adjacent, and read its weights once.

    All shards must reach the same order. So adapters are ordered by their first request, and not by
    their slots, which each shard numbers for itself.
    """
    groups: dict[int | None, list[int]] = {}
    for index, tokens in enumerate(scheduled):
        groups.setdefault(tokens.request.next_adapter_slot, []).append(index)
    return [index for group in groups.values() for index in group]


def _logits_requests(
    tokens: ScheduledTokens, batch_index: int, first_row: int
) -> list[LogitsRequest]:
    """Lists a request's logits: for its prompt logprobs, its next token, and its draft."""
    request = tokens.request
    start = request.num_computed_tokens
    end = start + tokens.num_tokens
    row_offset = first_row - start - 1  # from a position to the row that predicts its token
    wanted = []
    if start < request.prompt_logprobs_end:
        for position in range(start + 1, min(end + 1, request.prompt_logprobs_end)):
            row = row_offset + position
            wanted.append(
                LogitsRequest(
                    request, position, is_sampled=False, batch_index=batch_index, hidden_row=row
                )
            )
    if end == len(request.token_ids) and not request.pooling:
        next_token = LogitsRequest(
            request,
            position=end,
            is_sampled=True,
            batch_index=batch_index,
            hidden_row=row_offset + end,
            grammar_bitmask=tokens.grammar_bitmask,
        )
        wanted.append(next_token)
        if tokens.draft_token_ids:
            wanted += spec_decode.logits_requests_after(next_token, tokens)
    return wanted


def _chunk(tokens: ScheduledTokens, wanted: Sequence[LogitsRequest]) -> RequestChunk:
    request = tokens.request
    start = request.num_computed_tokens
    token_ids = request.token_ids[start : start + tokens.num_tokens].tolist()
    token_ids += tokens.draft_token_ids
    num_logits = start + len(token_ids) + 1 - wanted[0].position if wanted else 0
    return RequestChunk(
        tokens=token_ids,
        start=start,
        slot=request.next_adapter_slot,
        blocks=request.block_tables,
        rotary_shift=request.rotary_shift,
        active_modules=request.active_modules,
        num_logits=num_logits,
        num_unread=0 if request.pooling else len(token_ids) - num_logits,
        cache=request.cache,
        images=request.images,
        pair_start=request.pooling.pair_start if request.pooling else None,
    )


# The parts of `commit` that wait for the device.


def _commit_result(
    batch: Batch,
    sampler_output: SamplerOutput,
    pooled: Mapping[int, PooledChunk],
    errors: Mapping[int, str],
) -> StepResult:
    """Waits for the step's tokens and embeddings, and writes its result."""
    result = StepResult()
    in_step_order = [result.outputs.add() for _ in batch.scheduled]
    outputs = [in_step_order[index] for index in batch.output_indices]
    _commit_tokens(batch, sampler_output.wait(), outputs)
    for batch_index, pooled_chunk in pooled.items():
        if pooled_chunk.output is not None:
            _write_pooler_output(outputs[batch_index], pooled_chunk.output)
    for batch_index, error in errors.items():
        outputs[batch_index].error = error
    return result


def _commit_tokens(
    batch: Batch, tokens: Sequence[SampledToken | None], outputs: Sequence[RequestOutput]
) -> None:
    """Reports each token, replaces the placeholders, and appends the accepted draft tokens."""
    for index, wanted in enumerate(batch.logits_requests):
        if wanted.draft_token_ids:
            continue  # it was verified together with its request's first sample
        if wanted.batch_index in batch.lacks_bitmask:
            continue
        token = tokens[index]
        output = outputs[wanted.batch_index]
        if wanted.is_sampled:
            request = wanted.request
            request.token_ids[wanted.position] = token.id if token else 0
            if draft := batch.scheduled[wanted.batch_index].draft_token_ids:
                accepted, token = spec_decode.verify(draft, tokens[index : index + len(draft) + 1])
                _commit_accepted(request, accepted, token, output)
        if token is None:
            output.error = NON_FINITE
        elif wanted.is_sampled:
            _write_token(output.sampled, token)
        else:
            _write_token(output.prompt_logprobs.add(), token)


def _commit_accepted(
    request: RequestState,
    accepted: Sequence[SampledToken],
    next_token: SampledToken | None,
    output: RequestOutput,
) -> None:
    """Counts accepted draft tokens as computed. The request already holds the first of them."""
    if not accepted:
        return
    for token in accepted:
        _write_token(output.accepted.add(), token)
    request.token_ids.extend(token.id for token in accepted[1:])
    request.token_ids.append(next_token.id if next_token else 0)
    request.num_computed_tokens += len(accepted)


def _write_token(message: Token, token: SampledToken) -> None:
    message.id = token.id
    message.logprob = token.logprob
    message.rank = token.rank
    message.sampling_mask = token.sampling_mask
    for rank, (token_id, logprob) in enumerate(token.top_logprobs, 1):
        message.top_logprobs.add(id=token_id, logprob=logprob, rank=rank)


def _write_pooler_output(output: RequestOutput, pooler_output: Tensor) -> None:
    values = pooler_output.cpu().numpy()
    if np.isfinite(values).all():
        output.pooler_output = values.tobytes()
    else:
        output.error = NON_FINITE
