"""Several shards act as one."""

import pytest

from harness.reference import assert_same_output
from harness.server import concurrently, has_ended, wait_until

PROMPT = "seven wizards pack boxes"


@pytest.fixture(scope="module")
def pair(start, llama):
    """Every idle adapter but one goes to the disk cache."""
    flags = ("--max-active-adapters", 1, "--adapter-host-memory", 0, "--threads", 1)
    with start(llama, "--num-shard", 2, *flags) as server:
        yield server


def test_two_shards_answer_as_one_does(pair, server, adapter):
    adapters = [None, adapter("a"), adapter("b", r=3)]
    replies = concurrently(lambda id: pair.generate(PROMPT, id), adapters)
    for id, reply in zip(adapters, replies, strict=True):
        assert_same_output(reply, server.generate(PROMPT, id))
    assert len(pair.shards()) == 2


def test_a_shard_that_ends_at_the_start_ends_the_others(launch, llama):
    server = launch(llama, "--num-shard", 2, wait=False)
    first, second = wait_until(lambda: len(both := server.shards()) == 2 and both, "both run")
    first.suspend()
    second.kill()
    assert server.process.wait(60) == 1 and "error: the shard of rank 1" in server.log
    assert has_ended(first) and not list(server.scratch.glob("lorabay-*"))
