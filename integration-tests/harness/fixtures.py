"""A pytest plugin."""

from contextlib import ExitStack

import pytest

from harness.adapters import make_adapter
from harness.hub import Hub
from harness.models import tiny_model
from harness.server import Server


def pytest_addoption(parser):
    parser.addoption("--model-id", help="your own base model, for test_your_adapters.py")
    parser.addoption("--adapter", action="append", default=[], help="a directory of yours; repeats")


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


@pytest.fixture(scope="session")
def start(tmp_path_factory, hub):
    """`start(model, *flags)` gives a `Server` that reads pytest's temporary directories and `hub`."""

    def start(model, *flags, env=None, **options):
        flags = ("--adapter-dir", tmp_path_factory.getbasetemp(), *flags)
        return Server(model, *flags, env=hub.environment | (env or {}), **options)

    return start


@pytest.fixture
def launch(start):
    """As `start`, and stops the servers after the test."""
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(start(*arguments, **options))


@pytest.fixture(scope="session")
def server(start, llama):
    """The tiny Llama with default flags, shared by all tests."""
    with start(llama) as server:
        yield server


@pytest.fixture
def client(server):
    return server.openai


@pytest.fixture
def adapter(llama, tmp_path):
    """`adapter(name, **config)` makes an adapter for the tiny Llama."""
    return lambda name="adapter", **config: make_adapter(llama, tmp_path / name, **config)
