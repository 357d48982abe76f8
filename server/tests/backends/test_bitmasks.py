"""Tests grammar bitmasks that follow their step, and samples that are discarded without one."""

from threading import Event

import pytest

from harness.adapters import make_adapter
from harness.families import REQUIRES_GPU
from harness.models import tiny_model
from harness.reference import TOLERANCE
from lorabay.proto import shard_pb2 as pb

PROMPT = [7, 8, 9]
NUM_TOKENS = 4
SAMPLING = pb.SamplingParams(temperature=1, seed=3, frequency_penalty=2, num_prompt_tokens=3)
LOGPROBS = pb.LogprobsParams(mode=pb.LogprobsParams.PROCESSED)
# Request 1 has no grammar and no adapter, so grouping by adapter moves it behind request 2.
IS_CONSTRAINED = {0: True, 1: False, 2: True}


def bitmask(request_id, position):
    """Allows eight tokens, and none of them for another request or position."""
    return bytes(request_id * NUM_TOKENS + position) + b"\xff"


def messages(adapter, follows, late):
    """Runs three requests. The bitmask of each (request id, position) in `late` misses a step."""
    positions = dict.fromkeys(IS_CONSTRAINED, 0)
    late = set(late)
    while min(positions.values()) < NUM_TOKENS:
        step = pb.Step()
        bitmasks = pb.GrammarBitmasks()
        for request_id, position in list(positions.items()):
            if position == NUM_TOKENS:
                continue
            chunk = step.scheduled_requests.add(id=request_id, num_tokens=1)
            if position == 0:
                chunk.num_tokens = len(PROMPT)
                chunk.new_block_ids.add(ids=[request_id])
                step.new_requests.add(
                    id=request_id,
                    adapter=adapter if IS_CONSTRAINED[request_id] else None,
                    token_ids=PROMPT,
                    sampling_params=SAMPLING,
                    logprobs_params=LOGPROBS,
                )
            chunk.awaits_bitmask = IS_CONSTRAINED[request_id] and follows and position > 0
            if (request_id, position) in late:
                late.remove((request_id, position))
                continue
            if chunk.awaits_bitmask:
                bitmasks.by_request_id[request_id] = bitmask(request_id, position)
            elif IS_CONSTRAINED[request_id]:
                chunk.grammar_bitmask = bitmask(request_id, position)
            positions[request_id] += 1
        yield pb.StepMessage(step=step)
        if any(chunk.awaits_bitmask for chunk in step.scheduled_requests):
            yield pb.StepMessage(grammar_bitmasks=bitmasks)
    yield pb.StepMessage(step=pb.Step(finished_request_ids=IS_CONSTRAINED))


def generate(shard, adapter, follows, late=()):
    """Returns each request's tokens. Like the router, it waits for a result before it sends the
    next step's bitmasks, or the step after that."""
    stream = list(messages(adapter, follows, late))
    steps = [message.step for message in stream if message.HasField("step")]
    answered = [Event() for _ in steps]

    def paced():
        num_sent = 0
        for message in stream:
            assert num_sent < 2 or answered[num_sent - 2].wait(timeout=60)
            assert not shard.model_runner._adapter_pool._lock.locked()
            num_sent += message.HasField("step")
            yield message

    tokens = {request_id: [] for request_id in IS_CONSTRAINED}
    for step, event, result in zip(steps, answered, shard.execute_steps(paced()), strict=True):
        event.set()
        for chunk, output in zip(step.scheduled_requests, result.outputs, strict=True):
            if output.HasField("sampled"):
                tokens[chunk.id].append(output.sampled)
    return tokens


@pytest.mark.parametrize(
    "kernels", ["rust", "reference", pytest.param("triton", marks=REQUIRES_GPU)]
)
def test_a_bitmask_gives_the_same_token_with_its_step_after_it_or_late(
    make_driver, tmp_path, kernels
):
    model = tiny_model(tmp_path / "model")
    driver = make_driver(model, kernels, steps_in_flight=2)
    adapter = driver.download(make_adapter(model, tmp_path / "adapter"))
    driver.preload([adapter])
    expected = generate(driver.shard, adapter, follows=False)
    assert [token.id // 8 for token in expected[0] + expected[2]] == [0, 1, 2, 3, 8, 9, 10, 11]
    for late in ([], [(0, 1), (2, 3)]):
        for request_id, tokens in generate(driver.shard, adapter, True, late).items():
            for token, expected_token in zip(tokens, expected[request_id], strict=True):
                assert token.id == expected_token.id
                assert abs(token.logprob - expected_token.logprob) < TOLERANCE
