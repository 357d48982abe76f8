"""JetStream's gRPC services, called through generated stubs, and its Orbax adapters."""

import importlib
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import torch
from grpc_tools import protoc
from tokenizers import Tokenizer, processors

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.maxtext import MODULES, kernels_of, save_orbax
from harness.reference import TOLERANCE, difference, load_peft
from harness.server import lorabay, wait_until
from harness.usage import billed

pytestmark = pytest.mark.slow

HEAD_DIM = 12
BOS = 0
PROMPT = "the lazy dog"


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    """Compiles JetStream's protos, and returns a namespace of all their messages and stubs."""
    output_dir = tmp_path_factory.mktemp("stubs")
    protos = ("jetstream", "multi_lora_decoding")
    arguments = [
        "protoc",
        f"-I{Path(__file__).parents[1] / 'proto'}",
        f"--python_out={output_dir}",
        f"--grpc_python_out={output_dir}",
        *(f"{proto}.proto" for proto in protos),
    ]
    assert protoc.main(arguments) == 0
    definitions = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(output_dir)
        for proto in protos:
            for suffix in ("_pb2", "_pb2_grpc"):
                definitions |= vars(importlib.import_module(proto + suffix))
    return SimpleNamespace(**definitions)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """Copies the tiny Llama, and makes its tokenizer add a BOS token."""
    directory = shutil.copytree(llama, tmp_path_factory.mktemp("jetstream") / "model")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<eos> $A", None, [("<eos>", BOS)])
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@pytest.fixture(scope="module")
def server(start, model):
    tenants = model.with_name("tenants.json")
    acme = {"name": "acme", "key": "acme", "max_concurrent_requests": 2}
    app = {"name": "app", "keys": [{"key": "app", "scope": "inference"}], "requests_per_minute": 2}
    tenants.write_text(json.dumps([acme, app]))
    flags = "--api-key", "user", "--admin-key", "admin", "--tenants", tenants, "--seed", 0
    with start(model, "--grpc-port", 0, "--max-adapter-size", "1MB", *flags) as server:
        yield server.with_key("admin")


@pytest.fixture(scope="module")
def address(server):
    return re.search(r"gRPC services are at (\S+:\d+)", server.log)[1]


@pytest.fixture(scope="module")
def jetstream(address, pb):
    """Yields a function for each RPC, which takes an API key and the request's fields."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        orchestrator = pb.OrchestratorStub(channel)
        adapters = pb.v1Stub(channel)

        def bound(method, message):
            def call(key="admin", tenant=None, priority=None, **fields):
                metadata = [("authorization", f"Bearer {key}")] if key else []
                metadata += [("x-lorabay-tenant", tenant)] if tenant else []
                metadata += [("x-vllm-priority", priority)] if priority else []
                return method(message(**fields), metadata=metadata)

            return call

        yield SimpleNamespace(
            decode=bound(orchestrator.Decode, pb.DecodeRequest),
            health=bound(orchestrator.HealthCheck, pb.HealthCheckRequest),
            models=bound(adapters.models, pb.ListAdaptersRequest),
            load=bound(adapters.load_lora_adapter, pb.LoadAdapterRequest),
            unload=bound(adapters.unload_lora_adapter, pb.UnloadAdapterRequest),
        )


@pytest.fixture(scope="module")
def peft_adapter(llama, tmp_path_factory):
    """Saves a PEFT adapter whose weights are exactly representable in bfloat16."""
    targets = list(MODULES.values())
    directory = make_adapter(llama, tmp_path_factory.mktemp("peft"), r=4, target_modules=targets)
    with edit_tensors(directory) as tensors:
        tensors |= {key: tensor.bfloat16().float() for key, tensor in tensors.items()}
    return directory


@pytest.fixture(scope="module")
def orbax(peft_adapter, tmp_path_factory):
    return save_orbax(
        kernels_of(peft_adapter, HEAD_DIM), peft_adapter, tmp_path_factory.mktemp("orbax")
    )


def join_stream(stream):
    """Returns the text and the token ids of each sequence in a Decode stream."""
    steps = [response.stream_content.samples for response in stream]
    sequences = []
    for deltas in zip(*steps, strict=True):
        text = "".join(delta.text for delta in deltas)
        token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
        sequences.append((text, token_ids))
    return sequences


def rpc_error(call):
    """Runs an RPC that must fail, and returns its status code's name and its message."""
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    error = caught.value
    return SimpleNamespace(code=error.code().name, message=error.details())


def test_messages_use_jetstreams_field_numbers(pb):
    fields = {"max_tokens": 1, "num_samples": 3, "lora_adapter_id": "a", "has_bos": True}
    request = pb.DecodeRequest(token_content={"token_ids": [2]}, **fields)
    assert request.SerializeToString() == bytes.fromhex("2001 32030a0102 4003 4a0161 5001")
    response = pb.DecodeResponse.FromString(bytes.fromhex("1a080a060a0178120107"))
    assert join_stream([response]) == [("x", [7])]


def test_the_legacy_session_cache_field_is_rejected(jetstream):
    request = {"text_content": {"text": PROMPT}, "max_tokens": 1, "metadata": {"start_time": 1}}
    assert len(list(jetstream.decode(**request))) == 1
    error = rpc_error(lambda: jetstream.decode(**request, session_cache="earlier"))
    assert error.code == "INVALID_ARGUMENT" and "`session_cache`" in error.message


def test_an_orbax_adapter_is_loaded_decoded_listed_and_unloaded(
    jetstream, model, peft_adapter, orbax
):
    def adapter_info():
        response = jetstream.models(key="user")
        assert response.success
        return {info.adapter_id: info for info in response.adapter_infos}.get("sql")

    assert jetstream.health(key=None).is_live
    assert jetstream.load(adapter_id="sql", adapter_path=str(orbax)).success
    assert (adapter_info().status, adapter_info().loading_cost, adapter_info().size_hbm) == (
        "loaded_cpu",
        1,
        0,
    )

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(PROMPT).ids
    output = load_peft(model, peft_adapter).generate(
        input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=12
    )
    expected = output[0, len(ids) :].tolist()
    for content, text in [
        ({"text_content": {"text": PROMPT}}, tokenizer.decode(expected)),
        ({"text_content": {"text": f"<eos>{PROMPT}"}, "has_bos": True}, tokenizer.decode(expected)),
        ({"token_content": {"token_ids": ids[1:]}}, ""),
        ({"token_content": {"token_ids": ids}, "has_bos": True}, ""),
    ]:
        stream = jetstream.decode(key="user", lora_adapter_id="sql", max_tokens=12, **content)
        assert join_stream(stream) == [(text, expected)]
    [(_, base_ids)] = join_stream(jetstream.decode(max_tokens=12, text_content={"text": PROMPT}))
    assert base_ids != expected
    assert (adapter_info().status, adapter_info().loading_cost) == (
        "loaded_hbm",
        0,
    ) and adapter_info().size_hbm

    assert jetstream.unload(adapter_id="sql").success
    wait_until(lambda: not adapter_info(), "it is gone")
    again = jetstream.unload(adapter_id="sql")
    assert not again.success and "cannot be found" in again.error_message


def test_scopes_rates_and_usage_apply_as_over_http(server, jetstream):
    for change in (jetstream.load, jetstream.unload):
        error = rpc_error(lambda change=change: change(key="app", adapter_id="sql"))
        assert error.code == "PERMISSION_DENIED" and "`inference`" in error.message
    request = {"token_content": {"token_ids": [5, 6, 7]}, "has_bos": True, "max_tokens": 9}
    sequences = join_stream(jetstream.decode(key="app", num_samples=3, **request))
    sequences += join_stream(jetstream.decode(tenant="app", **request))
    with pytest.raises(grpc.RpcError, match="requests_per_minute") as refusal:
        list(jetstream.decode(key="app", **request))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 1 <= int(dict(refusal.value.trailing_metadata())["retry-after"]) <= 30
    assert billed(server.with_key("app")) == {
        "requests": 2,
        "prompt_tokens": 6,
        "cached_tokens": 0,
        "completion_tokens": sum(len(ids) for _, ids in sequences),
    }


def test_num_samples_streams_each_sequence_at_a_fixed_index(jetstream):
    samples = join_stream(
        jetstream.decode(text_content={"text": PROMPT}, max_tokens=9, num_samples=3)
    )
    assert len({tuple(ids) for _, ids in samples}) == 3
    assert all(len(ids) == 9 or ids[-1] == BOS for _, ids in samples)


@pytest.mark.parametrize(
    ("fields", "code", "expected_error"),
    [
        ({"key": None}, "UNAUTHENTICATED", "Bearer"),
        ({"lora_adapter_id": "./nöthing" + "é" * 500}, "NOT_FOUND", "No adapter found"),
        ({"text_content": None}, "INVALID_ARGUMENT", "text_content"),
        ({"max_tokens": -1}, "INVALID_ARGUMENT", "max_tokens"),
        ({"num_samples": 2**31 - 1}, "INVALID_ARGUMENT", "--max-n"),
        (
            {"text_content": None, "token_content": {"token_ids": [-1]}},
            "INVALID_ARGUMENT",
            "negative",
        ),
        ({"text_content": {"text": "x" * (3 << 20)}}, "OUT_OF_RANGE", "limit"),
    ],
)
def test_invalid_decode_requests_get_a_status_code_and_a_reason(
    jetstream, fields, code, expected_error
):
    error = rpc_error(lambda: jetstream.decode(**{"text_content": {"text": "x"}} | fields))
    assert error.code == code and expected_error in error.message


def test_a_post_without_the_grpc_content_type_is_rejected(server, address):
    def post(content_type):
        url = f"http://{address}/jetstream_proto.Orchestrator/Decode"
        message = bytes.fromhex("0000000007 2001 2a030a0178")
        return server.http.post(url, content=message, headers={"Content-Type": content_type})

    assert (post("application/grpc").status_code, post("text/plain").status_code) == (200, 415)


def test_the_priority_header_applies_as_over_http(jetstream, server):
    acme = server.with_key("acme")
    request = {"key": "acme", "text_content": {"text": "x"}, "max_tokens": 1}
    invalid = rpc_error(lambda: jetstream.decode(priority="high", **request))
    assert invalid.code == "INVALID_ARGUMENT" and "X-Vllm-Priority" in invalid.message

    # Background requests must leave one of the tenant's two slots to live ones.
    assert acme.post("/pause").is_success
    background = jetstream.decode(priority="1", **request)
    wait_until(lambda: server.status()["base"]["queued"] == 1, "the first waits")
    second = jetstream.decode(priority="1", **request)
    wait_until(lambda: second.done() or server.status()["base"]["queued"] == 2, "it has arrived")
    assert acme.post("/resume").is_success
    assert join_stream(background)
    refusal = rpc_error(lambda: second)
    assert refusal.code == "RESOURCE_EXHAUSTED" and "`priority`" in refusal.message


def test_grpc_shares_keys_quotas_and_metrics_with_http(jetstream, server, orbax):
    fields = {"adapter_id": "own", "adapter_path": str(orbax)}
    assert rpc_error(lambda: jetstream.load(key="user", **fields)).code == "PERMISSION_DENIED"
    assert not jetstream.load(key="acme", **fields).success  # it has no adapter_dir

    def num_refusals():
        labels = {"route": "/jetstream_proto.Orchestrator/Decode", "status": "429"}
        samples = server.metrics()["lorabay_requests_total"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    earlier_refusals = num_refusals()
    assert server.with_key("acme").post("/pause").is_success
    request = {"key": "acme", "text_content": {"text": "x"}}
    queued = [jetstream.decode(**request) for _ in range(2)]
    wait_until(lambda: server.status()["base"]["queued"] == 2, "both wait")
    assert rpc_error(lambda: jetstream.decode(**request)).code == "RESOURCE_EXHAUSTED"
    for stream in queued:
        stream.cancel()
    wait_until(lambda: not server.status()["base"]["queued"], "both have left")
    assert num_refusals() == earlier_refusals + 1


def test_orbax_adapters_match_peft_in_each_layout_and_from_each_source(
    server, hub, model, peft_adapter, orbax, tmp_path
):
    kernels = kernels_of(peft_adapter, HEAD_DIM)
    kernels["out"]["lora_b.kernel"] = kernels["out"]["lora_b.kernel"].permute(2, 1, 0)
    zarr2_dir = save_orbax(
        kernels, peft_adapter, tmp_path / "loader", use_ocdbt=False, use_zarr3=False
    )
    assert "neither adapter_model" in server.upload("raw", orbax).text
    pushed = lorabay("adapters", "push", "pushed", orbax, "--url", server.url, "--api-key", "admin")
    assert pushed.returncode == 0, pushed.stderr
    reference = load_peft(model, peft_adapter)
    for adapter_id in (orbax, zarr2_dir, hub.publish("acme/orbax", orbax), "pushed"):
        response = server.generate(PROMPT, adapter_id, decoder_input_details=True)
        assert difference(response, reference) < TOLERANCE, adapter_id

    # An incremental copy, such as rsync's, changes only deeply nested files.
    chunk = next(zarr2_dir.glob("0/items/*query.lora_b.kernel/0*"))
    chunk.write_bytes(b"other weights")
    os.utime(chunk, (0, 0))
    wait_until(lambda: server.try_generate(PROMPT, zarr2_dir).is_error, "the change is noticed")


def test_invalid_or_ambiguous_orbax_checkpoints_are_rejected(
    jetstream, llama, peft_adapter, orbax, tmp_path
):
    def load_error(directory):
        response = jetstream.load(adapter_id="bad", adapter_path=str(directory))
        assert not response.success
        return response.error_message

    def copy(name, source=orbax):
        return shutil.copytree(source, tmp_path / name)

    kernels = kernels_of(peft_adapter, HEAD_DIM)
    square = make_adapter(llama, tmp_path / "square", r=72, target_modules=["o_proj"])
    assert "which axis" in load_error(
        save_orbax(kernels_of(square, HEAD_DIM), square, tmp_path / "a")
    )
    assert "mlp.wo" in load_error(
        save_orbax(kernels, peft_adapter, tmp_path / "b", mlp=torch.ones(2))
    )
    assert "r = 8" in load_error(edit_config(copy("rank"), r=8))
    assert "has up_proj" in load_error(
        edit_config(copy("mlp"), target_modules=["q_proj", "up_proj"])
    )
    assert "has modules_to_save" in load_error(
        edit_config(copy("head"), modules_to_save=["lm_head"])
    )
    os.mkfifo(copy("pipe") / "0/items/pipe")
    assert "a pipe" in load_error(tmp_path / "pipe")

    plain = save_orbax(kernels, peft_adapter, tmp_path / "plain", use_ocdbt=False)
    shutil.rmtree(next(copy("cut", plain).rglob("*query.lora_b.kernel/c")))
    assert "cannot read its Orbax checkpoint" in load_error(tmp_path / "cut")
    metadata = next(copy("huge", plain).rglob("*query.lora_a.kernel/zarr.json"))
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": [2**40, 2, 4]}))
    assert "adapter pool" in load_error(tmp_path / "huge")

    for index in range(2):
        (copy(f"large{index}") / "0/items/d/more").write_bytes(bytes(600_000))
    (tmp_path / "large1/0/items/d/yet-more").write_bytes(bytes(600_000))
    assert jetstream.load(adapter_id="fits", adapter_path=str(tmp_path / "large0")).success
    assert "--max-adapter-size" in load_error(tmp_path / "large1")
    (copy("linked") / "0/items/outside").symlink_to(Path(__file__).parent / "data")
    assert "leads out of" in load_error(tmp_path / "linked")
