"""Starts each server in float32, and gives it adapters in the way that its own docs describe."""

import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import httpx

from benchmarks.compatibility.forms import Adapter
from harness.server import TIMEOUT, Server, isolated_environment, wait_until
from lorabay.client.http import error_message

_VLLM_FLAGS = (
    "--dtype float32 --enforce-eager --max-model-len 512 --max-num-batched-tokens 512 "
    "--max-num-seqs 8 --enable-lora --max-lora-rank 256"
)
_VLLM_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Refused(Exception):
    """A server or its converter does not accept a model or an adapter."""


class Crashed(Exception):
    """A server has died. That may be the fault of its build, so it is no verdict on an adapter."""


class Contender(Protocol):
    def version(self) -> str:
        """Returns the server's name and version."""

    def serving(self, model: Path) -> AbstractContextManager[None]:
        """Serves a base model."""

    def loaded(self, adapter: Adapter) -> AbstractContextManager[str]:
        """Serves an adapter on it under the adapter's name, and gives the server's URL."""


class Lorabay:
    def version(self) -> str:
        return f"lorabay {version('lorabay')}"

    @contextmanager
    def serving(self, model: Path) -> Iterator[None]:
        with Server(model, "--dtype", "float32", "--adapter-dir", model.parent) as server:
            self._url = server.url
            yield

    def loaded(self, adapter: Adapter) -> AbstractContextManager[str]:
        return _loaded_by_route(self._url, adapter)


class Vllm:
    def __init__(self, command: Path) -> None:
        self._command = command

    def version(self) -> str:
        code = "import importlib.metadata as m; print(m.version('vllm'))"
        return f"vLLM {_output(self._command.with_name('python'), '-c', code).strip()}"

    @contextmanager
    def serving(self, model: Path) -> Iterator[None]:
        command: list[Path | str] = [self._command, "serve", model, *_VLLM_FLAGS.split()]
        with _running(command, model.with_suffix(".vllm.log"), _VLLM_ENVIRONMENT) as self._url:
            yield

    def loaded(self, adapter: Adapter) -> AbstractContextManager[str]:
        return _loaded_by_route(self._url, adapter)


class LlamaCpp:
    """It reads adapters only at startup, where one bad adapter ends it, so each gets a server."""

    def __init__(self, binary: Path) -> None:
        self._binary = binary.absolute()

    def version(self) -> str:
        commit = re.search(r"commit (\w+)", _output(self._binary, "--version"))
        return f"llama.cpp {commit[1] if commit else ''}"

    @contextmanager
    def serving(self, model: Path) -> Iterator[None]:
        self._model = model
        self._model_file = self._convert("convert_hf_to_gguf.py", model)
        yield

    @contextmanager
    def loaded(self, adapter: Adapter) -> Iterator[str]:
        file = self._convert("convert_lora_to_gguf.py", adapter.served, "--base", self._model)
        flags = "-t 1 -c 2048 -np 4 --cache-ram 0 -ctk f32 -ctv f32 -fa off"
        command: list[Path | str] = [
            self._binary,
            "-m",
            self._model_file,
            "--lora",
            file,
            *flags.split(),
        ]
        with _running(command, file.with_suffix(".server.log"), {}) as url:
            yield url

    def _convert(self, script_name: str, source: Path, *flags: object) -> Path:
        output = source.with_suffix(".gguf")
        log = source.with_suffix(".convert.log")
        script = self._binary.parents[2] / script_name
        command = [script, source, "--outtype", "f32", "--outfile", output, *flags]
        # A fork saves importing torch and transformers for each adapter.
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_run_script, args=(list(map(str, command)), log))
        process.start()
        process.join()
        if process.exitcode:
            raise Refused(f"by the converter: {_last_error(log)}")
        return output


@contextmanager
def _loaded_by_route(url: str, adapter: Adapter) -> Iterator[str]:
    body = {"lora_name": adapter.name, "lora_path": str(adapter.served)}
    with httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False) as http:
        response = http.post("/v1/load_lora_adapter", json=body)
        if response.is_error:
            raise Refused(f"at load: {error_message(response.status_code, response.text)}")
        try:
            yield url
        finally:
            if not _is_healthy(url):
                raise Crashed(f"the server crashed with {adapter.name}")


@contextmanager
def _running(command: list[Path | str], log: Path, environment: dict[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_ready() -> bool:
        if process.poll() is not None:
            raise Refused(f"at startup: {_last_error(log)}")
        return _is_healthy(url)

    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=isolated_environment(PYTHONPATH="", **environment),
            stdout=file,
            stderr=file,
        )
    try:
        wait_until(is_ready, "the server is ready", interval=0.2)
        yield url
    finally:
        process.terminate()
        process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=TIMEOUT, trust_env=False).is_success
    return False


def _run_script(command: list[str], log: Path) -> None:
    file = log.open("w")
    os.dup2(file.fileno(), sys.stdout.fileno())
    os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


def _last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if re.search(r"Error|ERROR|failed to apply", line)]
    return " ".join((errors or lines)[-3:])


def _output(*command: Path | str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
