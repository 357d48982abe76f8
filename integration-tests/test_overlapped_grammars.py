"""Structured output with two steps in flight, where a grammar's bitmask follows its step."""

from contextlib import ExitStack

import pytest

from harness.faults import Faults
from harness.server import concurrently, wait_until

# Each position allows other tokens than the one before it, so a stale bitmask shows.
REGEX = {"type": "regex", "value": "([a-f][0-4][G-M]é){12}"}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
GRAMMARS = [REGEX, {"type": "json", "value": SCHEMA}, None, REGEX]


@pytest.mark.slow
def test_constrained_outputs_equal_those_of_one_step_in_flight(
    launch, server, llama, adapter, tmp_path
):
    faults = Faults(tmp_path)
    env = faults.environment | {"LORABAY_KERNELS": "reference", "LORABAY_STEPS_IN_FLIGHT": "2"}
    # Drafts from the repeated outputs would leave only one step in flight.
    overlapped = launch(llama, "--speculative-tokens", 0, env=env)
    adapters = [None, adapter("a")]
    cases = range(len(GRAMMARS))

    def stream(target, case):
        options = {"max_new_tokens": 50, "do_sample": True, "repetition_penalty": 1.2}
        return target.stream(
            "the fox", adapters[case % 2], seed=case, grammar=GRAMMARS[case], **options
        )

    def token_ids(target, case, interrupt=lambda: None):
        with stream(target, case) as events:
            first_events = [next(events) for _ in range(5)]
            if case == 0:
                interrupt()
            return [event["token"]["id"] for event in (*first_events, *events)]

    def cancel_another():
        with stream(overlapped, 3) as events:
            next(events)
            next(events)

    def kill_shard():
        overlapped.shard().kill()
        until_killed.close()

    expected = [token_ids(server, case) for case in cases]
    assert concurrently(lambda case: token_ids(overlapped, case, cancel_another), cases) == expected
    assert faults.bitmasks_followed
    assert overlapped.metric("lorabay_shard_restarts_total") == 0
    with ExitStack() as until_killed:
        until_killed.enter_context(faults.slow_steps())
        assert concurrently(lambda case: token_ids(overlapped, case, kill_shard), cases) == expected
    wait_until(lambda: overlapped.metric("lorabay_shard_restarts_total") == 1, "it has restarted")
    wait_until(lambda: overlapped.metric("vllm:kv_cache_usage_perc") == 0, "every block is free")
