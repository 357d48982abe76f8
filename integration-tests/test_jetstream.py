"""JetStream's gRPC services, through the stubs that grpcio generates, and its Orbax adapters."""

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

HEAD_DIM, BOS = 12, 0
PROMPT = "the lazy dog"


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    out, files = tmp_path_factory.mktemp("stubs"), ("jetstream", "multi_lora_decoding")
    options = [f"-I{Path(__file__).parents[1] / 'proto'}", f"--python_out={out}"]
    assert not protoc.main(
        ["", *options, f"--grpc_python_out={out}", *(f"{f}.proto" for f in files)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(out)
        modules = [importlib.import_module(f + end) for f in files for end in ("_pb2", "_pb2_grpc")]
    return SimpleNamespace(**{name: value for m in modules for name, value in vars(m).items()})


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """The tiny Llama, with a tokenizer that starts each text with a token."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("jetstream") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<eos> $A", None, [("<eos>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def keyless(start, model):
    tenants = model.with_name("tenants.json")
    tenants.write_text(json.dumps([{"name": "acme", "key": "acme", "max_concurrent_requests": 2}]))
    flags = "--api-key", "user", "--admin-key", "admin", "--tenants", tenants
    with start(model, "--grpc-port", 0, "--max-adapter-size", "1MB", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def server(keyless):
    return keyless.with_key("admin")


@pytest.fixture(scope="module")
def address(server):
    return re.search(r"gRPC services are at (\S+:\d+)", server.log)[1]


@pytest.fixture(scope="module")
def jetstream(address, pb):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        orchestrator, adapters = pb.OrchestratorStub(channel), pb.v1Stub(channel)

        def bound(method, message):
            def call(key="admin", **fields):
                return method(
                    message(**fields), metadata=key and [("authorization", f"Bearer {key}")]
                )

            return call

        yield SimpleNamespace(
            decode=bound(orchestrator.Decode, pb.DecodeRequest),
            health=bound(orchestrator.HealthCheck, pb.HealthCheckRequest),
            models=bound(adapters.models, pb.ListAdaptersRequest),
            load=bound(adapters.load_lora_adapter, pb.LoadAdapterRequest),
            unload=bound(adapters.unload_lora_adapter, pb.UnloadAdapterRequest),
        )


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    """With the numbers that bfloat16 keeps."""
    targets = list(MODULES.values())
    folder = make_adapter(llama, tmp_path_factory.mktemp("peft"), r=4, target_modules=targets)
    with edit_tensors(folder) as tensors:
        tensors |= {key: tensor.bfloat16().float() for key, tensor in tensors.items()}
    return folder


@pytest.fixture(scope="module")
def orbax(original, tmp_path_factory):
    return save_orbax(kernels_of(original, HEAD_DIM), original, tmp_path_factory.mktemp("orbax"))


def joined(stream):
    """Each sample's text and token ids."""
    samples = zip(*(reply.stream_content.samples for reply in stream), strict=True)
    return [
        ("".join(part.text for part in own), [id for part in own for id in part.token_ids])
        for own in samples
    ]


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code().name, caught.value.details()


def test_the_messages_have_jetstreams_numbers(pb):
    fields = {"max_tokens": 1, "num_samples": 3, "lora_adapter_id": "a", "has_bos": True}
    request = pb.DecodeRequest(token_content={"token_ids": [2]}, **fields)
    assert request.SerializeToString() == bytes.fromhex("2001 32030a0102 4003 4a0161 5001")
    reply = pb.DecodeResponse.FromString(bytes.fromhex("1a080a060a0178120107"))
    assert joined([reply]) == [("x", [7])]


def test_an_early_clients_session_is_refused(jetstream):
    request = {"text_content": {"text": PROMPT}, "max_tokens": 1, "metadata": {"start_time": 1}}
    assert len(list(jetstream.decode(**request))) == 1
    code, message = refusal(lambda: jetstream.decode(**request, session_cache="earlier"))
    assert code == "INVALID_ARGUMENT" and "`session_cache`" in message


def test_an_orbax_adapter_is_loaded_decoded_listed_and_unloaded(jetstream, model, original, orbax):
    def listed():
        reply = jetstream.models(key="user")
        assert reply.success
        return {info.adapter_id: info for info in reply.adapter_infos}.get("sql")

    assert jetstream.health(key=None).is_live
    assert jetstream.load(adapter_id="sql", adapter_path=str(orbax)).success
    assert (listed().status, listed().loading_cost, listed().size_hbm) == ("loaded_cpu", 1, 0)

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(PROMPT).ids
    output = load_peft(model, original).generate(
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
        assert joined(stream) == [(text, expected)]
    assert joined(jetstream.decode(max_tokens=12, text_content={"text": PROMPT}))[0][1] != expected
    assert (listed().status, listed().loading_cost) == ("loaded_hbm", 0) and listed().size_hbm

    assert jetstream.unload(adapter_id="sql").success
    wait_until(lambda: not listed(), "it is gone")
    again = jetstream.unload(adapter_id="sql")
    assert not again.success and "cannot be found" in again.error_message


def test_several_samples_keep_their_places(jetstream):
    samples = joined(jetstream.decode(text_content={"text": PROMPT}, max_tokens=9, num_samples=3))
    assert len({tuple(ids) for _, ids in samples}) == 3
    assert all(len(ids) == 9 or ids[-1] == BOS for _, ids in samples)


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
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
def test_a_refusal_has_its_code_and_cause(jetstream, fields, code, cause):
    found = refusal(lambda: jetstream.decode(**{"text_content": {"text": "x"}} | fields))
    assert found[0] == code and cause in found[1]


def test_a_web_pages_post_is_not_taken_for_a_call(server, address):
    def post(content_type):
        url = f"http://{address}/jetstream_proto.Orchestrator/Decode"
        message = bytes.fromhex("0000000007 2001 2a030a0178")
        return server.http.post(url, content=message, headers={"Content-Type": content_type})

    assert (post("application/grpc").status_code, post("text/plain").status_code) == (200, 415)


def test_keys_quotas_and_metrics_are_those_of_http(jetstream, server, orbax):
    fields = {"adapter_id": "own", "adapter_path": str(orbax)}
    assert refusal(lambda: jetstream.load(key="user", **fields))[0] == "PERMISSION_DENIED"
    assert not jetstream.load(key="acme", **fields).success  # it has no adapter_dir

    assert server.with_key("acme").post("/pause").is_success
    request = {"key": "acme", "text_content": {"text": "x"}}
    held = [jetstream.decode(**request) for _ in range(2)]
    wait_until(lambda: server.status()["base"]["queued"] == 2, "both wait")
    assert refusal(lambda: jetstream.decode(**request))[0] == "RESOURCE_EXHAUSTED"
    for stream in held:
        stream.cancel()
    wait_until(lambda: not server.status()["base"]["queued"], "both have left")
    route = "/jetstream_proto.Orchestrator/Decode"
    assert server.metric("lorabay_requests_total", route=route, status="429") == 1


def test_each_layout_and_source_is_exact(server, hub, model, original, orbax, tmp_path):
    kernels = kernels_of(original, HEAD_DIM)
    kernels["out"]["lora_b.kernel"] = kernels["out"]["lora_b.kernel"].permute(2, 1, 0)
    loaders = save_orbax(kernels, original, tmp_path / "loader", use_ocdbt=False, use_zarr3=False)
    assert "neither adapter_model" in server.upload("raw", orbax).text
    pushed = lorabay("adapters", "push", "pushed", orbax, "--url", server.url, "--api-key", "admin")
    assert pushed.returncode == 0, pushed.stderr
    reference = load_peft(model, original)
    for id in (orbax, loaders, hub.publish("acme/orbax", orbax), "pushed"):
        reply = server.generate(PROMPT, id, decoder_input_details=True)
        assert difference(reply, reference) < TOLERANCE, id

    # A copy that skips equal files changes only the innermost ones.
    chunk = next(loaders.glob("0/items/*query.lora_b.kernel/0*"))
    chunk.write_bytes(b"other weights")
    os.utime(chunk, (0, 0))
    wait_until(lambda: server.try_generate(PROMPT, loaders).is_error, "the change is noticed")


def test_what_cannot_be_read_exactly_is_refused(jetstream, llama, original, orbax, tmp_path):
    def cause(folder):
        reply = jetstream.load(adapter_id="bad", adapter_path=str(folder))
        assert not reply.success
        return reply.error_message

    def copy(name, source=orbax):
        return shutil.copytree(source, tmp_path / name)

    kernels = kernels_of(original, HEAD_DIM)
    square = make_adapter(llama, tmp_path / "square", r=72, target_modules=["o_proj"])
    assert "which axis" in cause(save_orbax(kernels_of(square, HEAD_DIM), square, tmp_path / "a"))
    assert "mlp.wo" in cause(save_orbax(kernels, original, tmp_path / "b", mlp=torch.ones(2)))
    assert "r = 8" in cause(edit_config(copy("rank"), r=8))
    assert "has up_proj" in cause(edit_config(copy("mlp"), target_modules=["q_proj", "up_proj"]))
    assert "has modules_to_save" in cause(edit_config(copy("head"), modules_to_save=["lm_head"]))
    os.mkfifo(copy("pipe") / "0/items/pipe")
    assert "a pipe" in cause(tmp_path / "pipe")

    plain = save_orbax(kernels, original, tmp_path / "plain", use_ocdbt=False)
    shutil.rmtree(next(copy("cut", plain).rglob("*query.lora_b.kernel/c")))
    assert "cannot read its Orbax checkpoint" in cause(tmp_path / "cut")
    metadata = next(copy("huge", plain).rglob("*query.lora_a.kernel/zarr.json"))
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": [2**40, 2, 4]}))
    assert "adapter pool" in cause(tmp_path / "huge")

    for index in range(2):
        (copy(f"large{index}") / "0/items/d/more").write_bytes(bytes(600_000))
    (tmp_path / "large1/0/items/d/yet-more").write_bytes(bytes(600_000))
    assert jetstream.load(adapter_id="fits", adapter_path=str(tmp_path / "large0")).success
    assert "--max-adapter-size" in cause(tmp_path / "large1")
    (copy("linked") / "0/items/outside").symlink_to(Path(__file__).parent / "data")
    assert "leads out of" in cause(tmp_path / "linked")
