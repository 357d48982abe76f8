"""A shard in this process, and just enough of a router to step it. It needs no Rust."""

import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue

from lorabay.adapters.sources import operator_source
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device
from lorabay.shard.settings import ShardSettings
from lorabay.shard.shard import Shard

DEFAULTS = dict.fromkeys(ShardSettings.__dataclass_fields__) | {
    "model_id": "",
    "rank": 0,
    "num_shard": 1,
    "device": "cpu",
    "dtype": "float32",
    "model_impl": "auto",
    "adapter_dirs": [],
    "private_dirs": [],
    "adapter_memory_fraction": 0.1,
    "max_active_adapters": 1024,
    "max_adapter_size": 1 << 30,
    "max_adapter_config_size": 1 << 20,
    "max_images": 16,
    "max_image_size": 1 << 20,
    "max_image_pixels": 1 << 20,
}


@dataclass(eq=False)
class Request:
    prompt: list[int]
    new_tokens: int
    adapter: int | None = None
    sampling: dict = field(default_factory=dict)
    scoring: pb.LogprobsParams = field(default_factory=pb.LogprobsParams)
    delay: float | None = None  # from the start of the run to its arrival
    pooling: pb.PoolingParams | None = None
    images: list[pb.Image] = field(default_factory=list)
    units: list[range] = field(default_factory=list)  # of tokens that see each other
    pooled: bytes = b""
    scored_prompt: list[pb.Token] = field(default_factory=list)
    output: list[pb.Token] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of its arrival, then of each token
    error: str = ""
    planned: int = 0
    tables: list[deque] = field(default_factory=list)  # for each group, the blocks that it holds

    @property
    def length(self):
        """The tokens that pass through the model: all but the last."""
        return len(self.prompt) + self.new_tokens - 1


class _Blocks:
    """Those of one cache group. The last that was freed is the next to be written over."""

    def __init__(self, group, size):
        self._group, self._size, self.free = group, size, list(range(group.num_blocks))

    def most(self, request):
        return min(-(-request.length // self._size), self._group.max_blocks_per_request)

    def advance(self, table, start, end):
        """Frees what lies behind the window at `start`, and returns the new blocks up to `end`."""
        had, wanted = (-(-position // self._size) for position in (start, end))
        if self._group.is_recurrent:
            had, wanted = len(table), 1
        elif window := self._group.sliding_window:
            needed = had - max(start + 1 - window, 0) // self._size
            self.free += [table.popleft() for _ in range(len(table) - needed)]
        table += (new := [self.free.pop() for _ in range(wanted - had)])
        return pb.BlockIds(ids=new)


class Driver:
    def __init__(self, checkpoint, scratch, **settings):
        self.shard = Shard(
            ShardSettings(**DEFAULTS | settings | {"scratch": str(scratch)}), checkpoint
        )
        self.info, self.evictions = self.shard.info, 0
        self._mover = ThreadPoolExecutor(1, initializer=device.enter, initargs=[self.shard.device])
        self._handles, self._sizes = count(), {}
        self._loads = {}  # of the adapters in the pool, least recently used first
        self._blocks = [_Blocks(group, self.info.block_size) for group in self.info.cache_groups]

    def download(self, folder):
        handle, source = next(self._handles), operator_source(str(folder))
        reply = self.shard.download(pb.DownloadRequest(handle=handle, adapter=source))
        assert reply.HasField("downloaded"), reply
        self._sizes[handle] = reply.downloaded.bytes
        return handle

    def add(self, stored):
        self.shard.store.add(handle := next(self._handles), stored)
        self._sizes[handle] = stored.layout.size
        return handle

    def size(self, handle):
        return self._sizes[handle]

    def run(self, requests, at_once=None, may_fail=False):
        """Serves them in order, with chunked prompts and as many steps in flight as it may."""
        waiting, running, ended, users = deque(requests), [], [], Counter()
        steps, in_flight = SimpleQueue(), deque()
        results, start = self.shard.execute_steps(iter(steps.get, None)), time.perf_counter()
        while waiting or running or ended:
            while waiting and len(running) < (at_once or len(requests)):
                now, delay = time.perf_counter(), waiting[0].delay
                if (arrival := now if delay is None else start + delay) > now:
                    break
                if not self._has_room([*running, waiting[0]]):
                    assert running, "the request is larger than the cache"
                    break
                if not self._load(waiting[0].adapter, users):
                    break
                running.append(request := waiting.popleft())
                request.times.append(arrival)
                users[request.adapter] += 1
            step, work = self._plan(running, ended)
            if work or step.finished_request_ids:
                steps.put(step)
                in_flight.append(work)
                if len(in_flight) < self.info.steps_in_flight and work:
                    continue
            elif not in_flight:
                self._mover.submit(int).result()
                continue
            for request, row in zip(in_flight.popleft(), next(results).outputs, strict=True):
                assert may_fail or not row.HasField("error"), row.error
                if self._record(request, row):
                    running.remove(request)
                    ended.append(request)
                    users[request.adapter] -= 1
            while len(in_flight) and not in_flight[0]:
                in_flight.popleft(), next(results)
        steps.put(None)
        assert not list(results)
        return requests

    def _plan(self, running, ended):
        step, work, left = (
            pb.Step(finished_request_ids=map(id, ended)),
            [],
            self.info.max_num_batched_tokens,
        )
        while ended:
            for blocks, table in zip(self._blocks, ended.pop().tables, strict=True):
                blocks.free += table
        for request in sorted(running, key=lambda request: request.planned < len(request.prompt)):
            tokens = min(max(len(request.prompt) - request.planned, 1), left)
            if tokens <= 0 or request.planned == request.length:
                continue
            for unit in (unit for unit in request.units if request.planned + tokens - 1 in unit):
                tokens = unit.stop - request.planned
            if not request.planned:
                if not self._is_loaded(request.adapter):
                    continue
                step.new_requests.append(self._start(request))
            start, groups = request.planned, zip(self._blocks, request.tables, strict=True)
            new = [blocks.advance(table, start, start + tokens) for blocks, table in groups]
            step.scheduled_requests.add(id=id(request), num_tokens=tokens, new_block_ids=new)
            work.append(request)
            request.planned, left = request.planned + tokens, left - tokens
        return step, work

    def _has_room(self, requests):
        groups = zip(self._blocks, self.info.cache_groups, strict=True)
        return all(sum(map(own.most, requests)) <= group.num_blocks for own, group in groups)

    def _start(self, request):
        short = self.info.longrope_threshold
        assert not len(request.prompt) <= short < request.length, "only the router starts again"
        request.tables = [deque() for _ in self._blocks]
        return pb.NewRequest(
            id=id(request),
            adapter=request.adapter,
            token_ids=request.prompt,
            sampling_params=pb.SamplingParams(
                num_prompt_tokens=len(request.prompt), **request.sampling
            ),
            logprobs_params=request.scoring,
            pooling_params=request.pooling,
            images=request.images,
        )

    def _record(self, request, row):
        """Whether the request has ended."""
        request.error, request.pooled = row.error, row.pooler_output
        request.scored_prompt += row.prompt_logprobs
        if row.HasField("sampled"):
            request.output.append(row.sampled)
            request.times.append(time.perf_counter())
        return request.error or request.pooled or len(request.output) == request.new_tokens

    def _load(self, handle, users):
        """Starts to load it, unless running requests hold too much of the pool."""
        if handle is None:
            return True
        if handle not in self._loads:
            idle = (other for other in list(self._loads) if not users[other])
            while sum(map(self._sizes.get, [handle, *self._loads])) > self.info.pool_bytes:
                if (evicted := next(idle, None)) is None:
                    assert self._loads, "the adapter is larger than the pool"
                    return False
                self.evict(evicted)
        self._loads[handle] = self._loads.pop(handle, None) or self._move(
            handle, pb.MoveRequest.DEVICE
        )
        return True

    def preload(self, handles):
        """Otherwise steps depend on when each load ends, and those of two shards would differ."""
        for handle in handles:
            self._load(handle, Counter(handles))
        self._mover.submit(int).result()

    def evict(self, handle):
        del self._loads[handle]
        self.evictions += 1
        return self._move(handle, pb.MoveRequest.HOST)

    def _move(self, handle, to):
        return self._mover.submit(self.shard.store.move, handle, to)

    def _is_loaded(self, handle):
        return handle is None or (self._loads[handle].done() and not self._loads[handle].result())
