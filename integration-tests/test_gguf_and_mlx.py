"""Serves adapters from GGUF and MLX-LM. `test_source_revalidation.py` has those from S3."""

import shutil

import pytest

from harness.adapters import make_adapter
from harness.conversions import save_gguf, save_mlx
from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, difference, load_peft, scored
from harness.server import lorabay
from lorabay.client import uploads
from lorabay.client.endpoint import Endpoint
from lorabay.utils.errors import UserError

PROMPT = "the quick brown fox jumps"


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    """A directory with one adapter as `peft`, `sql.gguf` and `mlx`."""
    directory = tmp_path_factory.mktemp("formats")
    original = make_adapter(llama, directory / "peft", r=4, lora_alpha=10)
    save_gguf(original, llama, directory / "sql.gguf")
    save_mlx(original, directory / "mlx")
    (directory / "model.safetensors").touch()  # no part of a single-file adapter beside it
    return directory


def digest(server, adapter_id, **parameters):
    response = server.try_generate(PROMPT, adapter_id, **parameters)
    assert response.is_success, response.text
    return response.headers["x-adapter-digest"]


@pytest.mark.parametrize("name", ["sql.gguf", "mlx"])
def test_each_format_matches_peft_from_a_path_the_hub_and_an_upload(
    server, llama, hub, saved, name
):
    repository = hub.publish("acme/formats", saved)
    uploads.push(Endpoint(server.url), "converted", saved / name)
    reference = load_peft(llama, saved / "peft")
    for adapter_id in (saved / name, f"{repository}/{name}@main", "converted"):
        response = server.generate(PROMPT, adapter_id, decoder_input_details=True)
        assert difference(response, reference) < TOLERANCE
    assert difference(response, load_peft(llama)) > 10 * TOLERANCE
    assert not hub.downloads[repository, "mlx/0000100_adapters.safetensors"]
    uploads.delete(Endpoint(server.url), "converted")


def test_a_gguf_alora_starts_at_its_invocation(server, llama, adapter, tmp_path):
    invocation = tiny_tokenizer().encode(PROMPT)[3:5]
    original = adapter(alora_invocation_tokens=invocation)
    converted = save_gguf(original, llama, tmp_path / "alora.gguf")
    response = server.generate(PROMPT, converted, decoder_input_details=True)
    assert difference(response, load_peft(llama, original)) < TOLERANCE
    _, base_logprobs = scored(server.generate(PROMPT, decoder_input_details=True))
    changes = (scored(response)[1][:4] - base_logprobs[:4]).abs()
    assert changes[:3].max() < TOLERANCE < changes[3]


def test_a_gguf_path_follows_its_file_and_a_name_keeps_it(server, llama, saved, adapter, tmp_path):
    path = shutil.copyfile(saved / "sql.gguf", tmp_path / "latest.gguf")
    old = digest(server, saved / "peft")
    assert lorabay("adapters", "load", "kept", path.name, "--url", server.url, cwd=tmp_path).stdout
    assert digest(server, path) == old
    newer = adapter()
    content = save_gguf(newer, llama, tmp_path / "newer.gguf").read_bytes()
    path.write_bytes(content[:5000])
    assert digest(server, path) == old
    path.write_bytes(content)
    assert digest(server, path) == digest(server, newer)
    assert digest(server, "kept") == old
    assert server.unload("kept").is_success


def test_an_id_or_upload_without_an_adapter_gets_a_clear_error(server, hub, saved, tmp_path):
    repository = hub.publish("acme/only-gguf", saved)
    for adapter_id, cause in [
        (saved, "name one of its GGUF files: sql.gguf"),
        (repository, "name one of its GGUF files: sql.gguf"),
        (f"{repository}/absent.gguf", "the Hub has no absent.gguf"),
        (saved / "absent.gguf", "not a file within an --adapter-dir"),
    ]:
        response = server.post("/v1/completions", prompt=PROMPT, model=str(adapter_id))
        assert response.status_code == 404
        assert cause in response.text
    (tmp_path / "cut.gguf").write_bytes((saved / "sql.gguf").read_bytes()[:5000])
    with pytest.raises(UserError, match="cut short"):
        uploads.push(Endpoint(server.url), "cut", tmp_path / "cut.gguf")
    assert "cut" not in server.names()
