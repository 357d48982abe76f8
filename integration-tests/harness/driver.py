"""Runs a shard in this process, with just enough of a scheduler to step it. It needs no Rust."""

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
    """A request's inputs and, after `Driver.run`, its outputs."""

    prompt: list[int]
    new_tokens: int
    adapter: int | None = None
    sampling: dict = field(default_factory=dict)
    scoring: pb.LogprobsParams = field(default_factory=pb.LogprobsParams)
    delay: float | None = None  # seconds from the start of the run to its arrival
    pooling: pb.PoolingParams | None = None
    images: list[pb.Image] = field(default_factory=list)
    bidirectional_spans: list[range] = field(default_factory=list)
    pooler_output: bytes = b""
    scored_prompt: list[pb.Token] = field(default_factory=list)  # the prompt logprobs
    output: list[pb.Token] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of its arrival, then of each token
    error: str = ""
    num_scheduled: int = 0
    block_tables: list[deque] = field(default_factory=list)  # one for each cache group

    @property
    def length(self):
        """The number of tokens that pass through the model, which is all but the last."""
        return len(self.prompt) + self.new_tokens - 1

    @property
    def is_prefilling(self):
        return self.num_scheduled < len(self.prompt)


class _BlockPool:
    """The blocks of one cache group. The last that was freed is the next to be overwritten."""

    def __init__(self, group, size):
        self.group = group
        self.free = list(range(group.num_blocks))
        self._size = size

    def max_blocks(self, request):
        return min(-(-request.length // self._size), self.group.max_blocks_per_request)

    def advance(self, table, start, end):
        """Frees what lies behind the window at `start`, and returns the new blocks up to `end`."""
        num_before = -(-start // self._size)
        num_new = -(-end // self._size) - num_before
        if self.group.is_recurrent:
            num_new = 1 - len(table)
        elif window := self.group.sliding_window:
            num_needed = num_before - max(start + 1 - window, 0) // self._size
            self.free += [table.popleft() for _ in range(len(table) - num_needed)]
        new_ids = [self.free.pop() for _ in range(num_new)]
        table += new_ids
        return pb.BlockIds(ids=new_ids)


class Driver:
    """Owns a shard, and plays the router's part: it loads adapters and schedules requests."""

    def __init__(self, checkpoint, scratch, **settings):
        self.shard = Shard(
            ShardSettings(**DEFAULTS | settings | {"scratch": str(scratch)}), checkpoint
        )
        self.info = self.shard.info
        self.evictions = 0
        self._mover = ThreadPoolExecutor(1, initializer=device.enter, initargs=[self.shard.device])
        self._handles = count()
        self._sizes = {}
        self._loads = {}  # a future for each adapter in the pool, least recently used first
        self._block_pools = [
            _BlockPool(group, self.info.block_size) for group in self.info.cache_groups
        ]

    def download(self, directory):
        """Has the shard read an adapter, and returns its handle."""
        handle = next(self._handles)
        source = operator_source(str(directory))
        response = self.shard.download(pb.DownloadRequest(handle=handle, adapter=source))
        assert response.HasField("downloaded"), response
        self._sizes[handle] = response.downloaded.bytes
        return handle

    def download_all(self, directories):
        """Returns a handle for each adapter directory. None stands for the base model."""
        return [None if path is None else self.download(path) for path in directories]

    def add(self, packed):
        """Adds an adapter that is already packed, and returns its handle."""
        handle = next(self._handles)
        self.shard.store.add(handle, packed)
        self._sizes[handle] = packed.layout.size
        return handle

    def size(self, handle):
        return self._sizes[handle]

    def run(self, requests, max_num_seqs=None, may_fail=False):
        """Serves the requests in order, with chunked prefill and all allowed steps in flight."""
        waiting = deque(requests)
        running = []
        finished = []  # those that the shard has yet to be told of
        users = Counter()  # the running requests of each adapter
        in_flight = deque()  # the scheduled requests of each step that is not answered
        steps = SimpleQueue()
        results = self.shard.execute_steps(iter(steps.get, None))
        start_time = time.perf_counter()
        while waiting or running or finished:
            self._admit(waiting, running, users, max_num_seqs or len(requests), start_time)
            step, scheduled = self._schedule(running, finished)
            if scheduled or step.finished_request_ids:
                steps.put(pb.StepMessage(step=step))
                in_flight.append(scheduled)
                if len(in_flight) < self.info.steps_in_flight and scheduled:
                    continue
            elif not in_flight:
                self._wait_for_moves()
                continue
            for request, output in zip(in_flight.popleft(), next(results).outputs, strict=True):
                assert may_fail or not output.HasField("error"), output.error
                if self._record(request, output):
                    running.remove(request)
                    finished.append(request)
                    users[request.adapter] -= 1
            while in_flight and not in_flight[0]:
                in_flight.popleft()
                next(results)
        steps.put(None)
        assert not list(results)
        return requests

    def _admit(self, waiting, running, users, max_running, start_time):
        """Starts the waiting requests that have arrived, while their blocks and adapters fit."""
        while waiting and len(running) < max_running:
            request = waiting[0]
            now = time.perf_counter()
            arrival = now if request.delay is None else start_time + request.delay
            if arrival > now:
                return
            if not self._has_room([*running, request]):
                assert running, "the request is larger than the cache"
                return
            if not self._load(request.adapter, users):
                return
            running.append(waiting.popleft())
            request.times.append(arrival)
            users[request.adapter] += 1

    def _schedule(self, running, finished):
        """Returns the next step, with decodes first, and the requests that are in it."""
        step = pb.Step(finished_request_ids=map(id, finished))
        while finished:
            for pool, table in zip(self._block_pools, finished.pop().block_tables, strict=True):
                pool.free += table
        scheduled = []
        token_budget = self.info.max_num_batched_tokens
        for request in sorted(running, key=lambda request: request.is_prefilling):
            start = request.num_scheduled
            end = start + min(max(len(request.prompt) - start, 1), token_budget)
            if end <= start or start == request.length:
                continue
            for span in request.bidirectional_spans:
                if end - 1 in span:
                    end = span.stop
            if start == 0:
                if not self._is_loaded(request.adapter):
                    continue
                step.new_requests.append(self._new_request(request))
            groups = zip(self._block_pools, request.block_tables, strict=True)
            new_block_ids = [pool.advance(table, start, end) for pool, table in groups]
            step.scheduled_requests.add(
                id=id(request), num_tokens=end - start, new_block_ids=new_block_ids
            )
            scheduled.append(request)
            request.num_scheduled = end
            token_budget -= end - start
        return step, scheduled

    def _has_room(self, requests):
        return all(
            sum(map(pool.max_blocks, requests)) <= pool.group.num_blocks
            for pool in self._block_pools
        )

    def _new_request(self, request):
        crosses_threshold = len(request.prompt) <= self.info.longrope_threshold < request.length
        assert not crosses_threshold, "only the router recomputes a request for LongRoPE"
        request.block_tables = [deque() for _ in self._block_pools]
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

    def _record(self, request, output):
        """Stores a step's output, and returns whether the request has finished."""
        request.error = output.error
        request.pooler_output = output.pooler_output
        request.scored_prompt += output.prompt_logprobs
        if output.HasField("sampled"):
            request.output.append(output.sampled)
            request.times.append(time.perf_counter())
        return request.error or request.pooler_output or len(request.output) == request.new_tokens

    def _load(self, handle, users):
        """Starts to load an adapter. Returns False if running requests fill the pool."""
        if handle is None:
            return True
        if handle not in self._loads:
            idle = (other for other in list(self._loads) if not users[other])
            while sum(map(self._sizes.get, [handle, *self._loads])) > self.info.pool_bytes:
                if (evicted := next(idle, None)) is None:
                    assert self._loads, "the adapter is larger than the pool"
                    return False
                self.evict(evicted)
        load = self._loads.pop(handle, None) or self._move(handle, pb.MoveRequest.DEVICE)
        self._loads[handle] = load  # as the most recently used
        return True

    def preload(self, handles):
        """Loads adapters now, so that no step depends on timing and two shards agree."""
        for handle in handles:
            self._load(handle, Counter(handles))
        self._wait_for_moves()

    def evict(self, handle):
        del self._loads[handle]
        self.evictions += 1
        return self._move(handle, pb.MoveRequest.HOST)

    def _move(self, handle, to):
        return self._mover.submit(self.shard.store.move, handle, to)

    def _wait_for_moves(self):
        self._mover.submit(lambda: None).result()

    def _is_loaded(self, handle):
        return handle is None or (self._loads[handle].done() and not self._loads[handle].result())
