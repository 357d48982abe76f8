"""Tests a server that checks an adapter's source, and who may read it, on every request."""

import json
import shutil
from functools import partial

import pytest

from harness.adapters import make_adapter
from harness.conversions import save_gguf, save_mlx
from harness.server import wait_until
from harness.sources import CALLER_TOKEN, PROMPT, WEIGHTS, assert_serves, digest, error_of, local_s3


@pytest.fixture(scope="module")
def s3():
    with local_s3() as s3:
        yield s3


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    """A directory inside --adapter-dir, with a tenants file and a catalog."""
    home = tmp_path_factory.mktemp("home")
    make_adapter(llama, home / "acme/own")
    acme = {"name": "acme", "key": "acme", "adapter_dir": str(home / "acme")}
    (home / "tenants.json").write_text(json.dumps([acme]))
    (home / "catalog.json").write_text(json.dumps({"broken": "acme/hidden-repo@hidden-branch"}))
    return home


@pytest.fixture(scope="module")
def revalidating(start, llama, hub, s3, home):
    """A server with tenants and one allowed S3 prefix, which checks sources on every request."""
    hub.publish("acme/hidden-repo", home / "acme/own")
    flags = ("--adapter-revalidation-s", 0, "--hub-token-ttl-s", 0)
    flags += ("--tenants", home / "tenants.json", "--admin-key", "admin")
    flags += ("--adapter-registry", home / "registry", "--adapter-catalog", home / "catalog.json")
    flags += ("--adapter-dir", "s3://adapters/listed")
    with start(llama, *flags, env={"AWS_ENDPOINT_URL": s3.url}) as server:
        yield server.with_key("admin")


@pytest.mark.slow
def test_an_adapter_id_follows_updates_and_deletions_at_its_source(revalidating, hub, s3, adapter):
    old = adapter("old")
    new = adapter("new")
    for publish in (partial(hub.publish, "acme/moving"), partial(s3.publish, "listed/moving")):
        adapter_id = publish(old)
        assert_serves(revalidating, adapter_id, old)
        publish(new)
        wait_until(
            lambda adapter_id=adapter_id: (
                digest(revalidating, adapter_id) == digest(revalidating, new)
            ),
            "it is the new one",
        )
        assert_serves(revalidating, adapter_id, new)
        listed = [
            entry["digest"]
            for entry in revalidating.status()["adapters"]
            if entry["id"] == adapter_id
        ]
        assert listed == [digest(revalidating, new)]
    assert hub.downloads["acme/moving", WEIGHTS] == 2

    del hub.tokens["acme/moving"]
    s3.client.delete_object(Bucket="adapters", Key="listed/moving/adapter_config.json")
    shutil.rmtree(new)
    for adapter_id in ("acme/moving", "s3://adapters/listed/moving", new):
        wait_until(lambda adapter_id=adapter_id: not digest(revalidating, adapter_id), "it is gone")
        assert error_of(revalidating, adapter_id)[0] == 404


@pytest.mark.slow
def test_an_unchanged_adapter_is_not_downloaded_again(revalidating, hub, s3, adapter):
    adapter_dir = adapter()
    ids = hub.publish("acme/still", adapter_dir), s3.publish("listed/still", adapter_dir)
    for adapter_id in ids:
        assert_serves(revalidating, adapter_id, adapter_dir)
    (adapter_dir / "README.md").write_text("A new commit, with the same adapter")
    ids = hub.publish("acme/still", adapter_dir), s3.publish("listed/still", adapter_dir)
    requests = hub.requests["acme/still"]
    s3.faults.append(503)  # Only a download would consume this fault.
    for adapter_id in ids * 3:
        assert_serves(revalidating, adapter_id, adapter_dir)
    assert s3.faults.pop()
    assert hub.downloads["acme/still", WEIGHTS] == 1
    assert hub.requests["acme/still"] - requests <= 4  # A HEAD per request, and one listing.


@pytest.mark.slow
def test_a_hub_outage_blocks_only_private_adapters(revalidating, hub, adapter):
    adapter_dir = adapter()
    public = hub.publish("acme/outage-public", adapter_dir)
    private = hub.publish("acme/outage-private", adapter_dir, token=CALLER_TOKEN)
    for adapter_id in (public, private):
        assert_serves(revalidating, adapter_id, adapter_dir, api_token=CALLER_TOKEN)
    hub.outages |= {public, private}
    assert_serves(revalidating, public, adapter_dir, api_token=CALLER_TOKEN)
    status, message = error_of(revalidating, private, api_token=CALLER_TOKEN)
    assert status == 503
    assert "--hub-token-ttl-s" in message
    hub.outages -= {public, private}
    assert_serves(revalidating, private, adapter_dir, api_token=CALLER_TOKEN)
    assert hub.downloads[private, WEIGHTS] == 1


@pytest.mark.slow
def test_s3_adapters_are_read_only_from_allowed_prefixes(revalidating, s3, adapter):
    adapter_dir = adapter()
    assert_serves(revalidating, s3.publish("listed/deep/one", adapter_dir), adapter_dir)
    unlisted = s3.publish("listed-not", adapter_dir)
    status, message = error_of(revalidating, unlisted)
    assert status == 404
    assert "--adapter-dir" in message
    assert revalidating.load("unlisted", unlisted).status_code == 404


@pytest.mark.slow
def test_an_adapter_dir_exposes_neither_uploads_nor_tenant_directories(revalidating, home, adapter):
    acme = revalidating.with_key("acme")
    later = adapter("later/adapter")
    assert acme.upload("sql", later).is_success
    assert digest(acme, "own")
    [upload] = home.glob("registry/**/adapter_config.json")
    for adapter_id in (upload.parent, home / "acme/own"):
        assert (
            error_of(revalidating, adapter_id)[0]
            == revalidating.load("stolen", adapter_id).status_code
            == 404
        )

    assert digest(revalidating, later)
    tenants = json.loads((home / "tenants.json").read_text())
    tenants.append({"name": "beta", "key": "beta", "adapter_dir": str(later.parent)})
    (home / "tenants.json").write_text(json.dumps(tenants))
    wait_until(lambda: digest(revalidating.with_key("beta"), "adapter"), "the new tenant is served")
    wait_until(lambda: not digest(revalidating, later), "the cached copy is out of reach")


@pytest.mark.slow
def test_only_the_operator_sees_why_a_shared_adapter_fails_to_load(revalidating):
    def errors(caller):
        texts = [caller.try_generate(PROMPT, "broken").text, caller.http.get("/adapters").text]
        merge = {"ids": ["broken", "broken"]}
        return [*texts, caller.try_generate(PROMPT, merged_adapters=merge).text]

    assert "hidden-repo" in errors(revalidating)[0]
    shown = errors(revalidating.with_key("acme"))
    assert "operator" in shown[0]
    assert not any("hidden-" in text for text in shown)


@pytest.mark.slow
def test_gguf_and_mlx_adapters_follow_their_remote_sources(
    revalidating, llama, hub, s3, adapter, tmp_path
):
    for version in (adapter("old"), adapter("new")):
        saved = tmp_path / f"saved-{version.name}"
        (saved / "upload").mkdir(parents=True)
        shutil.copy(
            save_gguf(version, llama, saved / "a.gguf"), saved / "upload/adapter_model.gguf"
        )
        save_mlx(version, saved / "mlx")
        expected = digest(revalidating, version)
        for root in (hub.publish("acme/converted", saved), s3.publish("listed/converted", saved)):
            for adapter_id in (f"{root}/a.gguf", f"{root}/upload", f"{root}/mlx"):
                wait_until(
                    lambda id=adapter_id, expected=expected: digest(revalidating, id) == expected,
                    f"{adapter_id} is the {version.name} one",
                )
    assert hub.downloads["acme/converted", "a.gguf"] == 2
    assert error_of(revalidating, "s3://adapters/listed/absent.gguf")[0] == 404
    assert "--adapter-dir" in error_of(revalidating, s3.publish("not-listed", saved) + "/a.gguf")[1]
    private = hub.publish("acme/private-gguf", saved, token=CALLER_TOKEN) + "/a.gguf"
    assert digest(revalidating, private, api_token=CALLER_TOKEN) == expected
    assert error_of(revalidating, private)[0] == 404
