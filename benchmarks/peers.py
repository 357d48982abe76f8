"""What lorabay is compared with. Each yields a function that gives its output tokens per second."""

import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch

from benchmarks.shared import OUTPUT, PROMPT, RANKS, VOCABULARY, Requests
from harness.reference import load_peft
from harness.server import concurrently, wait_until
from lorabay.client.load import Workload

Speed = Callable[[Requests, int], float]
_BROKEN_TEXT = "does not match the expected|UTF-8"


@contextmanager
def peft(model: Path, adapters: Sequence[Path]) -> Iterator[Speed]:
    """In process and in fixed batches, with PEFT's own mixed-adapter batching."""
    mixed = load_peft(model, adapters[0], dtype=torch.bfloat16)
    for adapter in adapters:
        mixed.load_adapter(adapter, adapter.name, autocast_adapter_dtype=False)

    def speed(requests: Requests, at_once: int, output: int = OUTPUT) -> float:
        start = time.perf_counter()
        for first in range(0, len(requests), at_once):
            batch = requests[first : first + at_once]
            prompts = torch.randint(VOCABULARY, (len(batch), PROMPT))
            tokens = mixed.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                adapter_names=[adapter.name if adapter else "__base__" for adapter in batch],
                min_new_tokens=output,
                max_new_tokens=output,
                do_sample=False,
            )
            assert tokens.shape[1] == PROMPT + output
        return len(requests) * output / (time.perf_counter() - start)

    speed(adapters[:2], 2, output=2)
    yield speed


@contextmanager
def llama_cpp(binary: Path, model: Path, adapters: Sequence[Path], threads: int) -> Iterator[Speed]:
    """`binary` is build/bin/llama-server in llama.cpp's source, which has the converters."""
    source, base = binary.absolute().parents[2], adapters[0].with_name("base.gguf")
    _convert(source / "convert_hf_to_gguf.py", base, model)
    files = [adapter.with_suffix(".gguf") for adapter in adapters]
    for index, (file, adapter) in enumerate(zip(files, adapters, strict=True)):
        if index < len(RANKS):
            _convert(source / "convert_lora_to_gguf.py", file, "--base", model, adapter)
        else:  # the same weights again, which it holds apart as lorabay does
            shutil.copy(files[index % len(RANKS)], file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -np 16 -c 8192 -t {threads} --cache-ram 0"
    flags += " --lora-init-without-apply --log-verbosity 1"
    command = [binary, "-m", base, "--lora", ",".join(map(str, files)), *flags.split()]
    process = subprocess.Popen(list(map(str, command)))
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)

    def is_healthy() -> bool:
        assert process.poll() is None, "llama.cpp did not start"
        with suppress(httpx.TransportError):
            return http.get("/health").is_success
        return False

    def complete(adapter: Path | None, output: int) -> None:
        [body] = Workload([""], 1, 1, PROMPT, output, vocab_size=VOCABULARY, stream=False).bodies()
        scales = [{"id": id, "scale": int(own == adapter)} for id, own in enumerate(adapters)]
        reply = http.post("/v1/completions", json=body | {"lora": scales})
        # It answers 500 after generating broken UTF-8, when the work is done.
        if not (reply.status_code == 500 and re.search(_BROKEN_TEXT, reply.text)):
            assert reply.is_success, reply.text
            assert reply.json()["usage"]["completion_tokens"] == output

    def speed(requests: Requests, at_once: int, output: int = OUTPUT) -> float:
        start = time.perf_counter()
        concurrently(lambda adapter: complete(adapter, output), requests, at_once)
        return len(requests) * output / (time.perf_counter() - start)

    try:
        wait_until(is_healthy, "llama.cpp is ready")
        speed(adapters[:2], 2, output=2)
        yield speed
    finally:
        process.terminate()
        process.wait()


def _convert(script: Path, out: Path, *arguments: object) -> None:
    command = [sys.executable, script, "--outtype", "bf16", "--outfile", out, *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
