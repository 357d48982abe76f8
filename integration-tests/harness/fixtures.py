"""The fixtures and options that all tests share, as a pytest plugin."""

from contextlib import ExitStack

import huggingface_hub
import pytest

from harness.adapters import make_adapter
from harness.hub import Hub
from harness.models import tiny_model
from harness.server import Server


def pytest_addoption(parser):
    parser.addoption("--model-id", help="your own base model, for test_your_adapters.py")
    parser.addoption("--adapter", action="append", default=[], help="your adapter; repeatable")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture
def hub_client(hub, tmp_path, monkeypatch):
    """Points this process's client at the stand-in, with an empty cache and no token."""
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)


@pytest.fixture(scope="session")
def start(tmp_path_factory, hub):
    """`start(model, *flags)` starts a `Server` that can read `hub` and pytest's temporary files."""

    def start(model, *flags, env=None, **options):
        flags = ("--adapter-dir", tmp_path_factory.getbasetemp(), *flags)
        return Server(model, *flags, env=hub.environment | (env or {}), **options)

    return start


@pytest.fixture
def launch(start):
    """Works like `start`, and stops the servers after the test."""
    with ExitStack() as servers:

        def launch(*arguments, **options):
            return servers.enter_context(start(*arguments, **options))

        yield launch


@pytest.fixture(scope="session")
def server(start, llama):
    """One server of the tiny Llama with default flags, which all tests share."""
    with start(llama) as server:
        yield server


@pytest.fixture
def client(server):
    return server.openai


@pytest.fixture
def adapter(llama, tmp_path):
    """`adapter(name, **config)` makes an adapter for the tiny Llama."""
    return lambda name="adapter", **config: make_adapter(llama, tmp_path / name, **config)
