"""Runs llama.cpp, PEFT, transformers, sentence-transformers and ONNX Runtime as contenders."""

import asyncio
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from transformers import AutoProcessor

from benchmarks.contenders import Contender, Lorabay, Request, send
from benchmarks.models import ADAPTER_WEIGHTS, Setup
from harness import reference
from harness.server import wait_until
from lorabay.client.load import Report

_LLAMA_FLAGS = "-c 8192 --cache-ram 0 --lora-init-without-apply --log-verbosity 1"
_BROKEN_UTF8 = re.compile("does not match the expected|UTF-8")


@dataclass(eq=False)
class LlamaCpp(Contender):
    """Runs `llama-server` on GGUF files that llama.cpp's own tools convert."""

    weights: str = "BF16"
    slots: int = 16  # which divide its context
    binary: Path = Path()  # build/bin/llama-server in llama.cpp's source, from --llama-server
    _adapters: Sequence[Path] = field(init=False)
    _process: subprocess.Popen[bytes] = field(init=False)
    _url: str = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        self._adapters = adapters
        model = self.convert_model()
        self.weight_bytes = model.stat().st_size
        loras = ",".join(str(self._convert_adapter(adapter)) for adapter in adapters)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        flags = f"--host 127.0.0.1 --port {port} -t {self.setup.threads} -np {self.slots} "
        flags += _LLAMA_FLAGS
        lora_flags = ["--lora", loras] if adapters else []
        self._process = subprocess.Popen([self.binary, "-m", model, *lora_flags, *flags.split()])
        wait_until(self._is_healthy, "llama.cpp is ready")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def generate(self, requests: Sequence[Request], concurrency: int) -> Report:
        bodies = [request.body() | self._lora_field(request.adapter) for request in requests]
        report = asyncio.run(send(self._url, requests, bodies, concurrency))
        # It answers 500 if an output is broken UTF-8, but only once it has done all the work.
        for error in list(filter(_BROKEN_UTF8.search, report.errors)):
            report.errors.remove(error)
            report.output_tokens += requests[0].output_tokens
        return report

    def logprobs(self, adapter: Path, token_ids: list[int]) -> list[float]:
        """Forces each token in turn with a logit bias, since llama.cpp scores no prompt."""
        options = {"temperature": 0, "n_predict": 1, "n_probs": 1, "id_slot": 0}
        logprobs = []
        with httpx.Client(base_url=self._url, timeout=None, trust_env=False) as http:
            for position, token_id in enumerate(token_ids[1:], start=1):
                body = {"prompt": token_ids[:position], "logit_bias": [[token_id, 1000]]}
                response = http.post("/completion", json=body | options | self._lora_field(adapter))
                [token] = response.raise_for_status().json()["completion_probabilities"]
                assert token["id"] == token_id
                logprobs.append(token["logprob"])
        return logprobs

    def _lora_field(self, adapter: Path | None) -> dict[str, Any]:
        assert adapter is None or adapter in self._adapters, "llama.cpp did not start with it"
        scales = [int(candidate == adapter) for candidate in self._adapters]
        return {"lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)]}

    def _is_healthy(self) -> bool:
        assert self._process.poll() is None, "llama.cpp did not start"
        with suppress(httpx.TransportError):
            return httpx.get(f"{self._url}/health", trust_env=False).is_success
        return False

    def convert_model(self) -> Path:
        """Returns the GGUF file of the benchmark's model, which it writes if it is missing."""
        unquantized = self.setup.directory / f"{self.setup.model_path().name}-BF16.gguf"
        self._run_converter("convert_hf_to_gguf.py", unquantized, self.setup.model_path())
        file = unquantized.with_name(unquantized.name.replace("BF16", self.weights))
        _make(file, self.binary.with_name("llama-quantize"), unquantized, file, self.weights)
        return file

    def _convert_adapter(self, adapter: Path) -> Path:
        """Converts an adapter. Hard links to the same weights get copies of one conversion."""
        file = adapter.with_suffix(".gguf")
        original = self.setup.shared.setdefault((adapter / ADAPTER_WEIGHTS).stat().st_ino, file)
        if original != file:
            return Path(shutil.copy(original, file))
        base = self.setup.model_path()
        self._run_converter("convert_lora_to_gguf.py", file, "--base", base, adapter)
        return file

    def _run_converter(self, name: str, output: Path, *arguments: object) -> None:
        script = self.binary.absolute().parents[2] / name
        _make(output, sys.executable, script, "--outtype", "bf16", "--outfile", output, *arguments)


@dataclass(eq=False)
class LorabayOnGGUF(Lorabay):
    """Runs lorabay on the very file that `LlamaCpp` serves with the same `weights`."""

    weights: str = "BF16"
    binary: Path = Path()  # as in `LlamaCpp`

    def model_path(self) -> Path:
        peer = LlamaCpp(self.weights, binary=self.binary)
        peer.setup = self.setup
        return peer.convert_model()


@dataclass(eq=False)
class Peft(Contender):
    """Runs transformers and PEFT in this process, in bfloat16 and in fixed batches."""

    # If it is set, only so many decode steps run, and the time of the rest is extrapolated.
    timed_decodes: int | None = None
    _model: Any = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        self._model = load_peft_model(self.setup, adapters)

    def stop(self) -> None:
        self._model = None

    def generate(self, requests: Sequence[Request], concurrency: int) -> Report:
        report = Report()
        for first in range(0, len(requests), concurrency):
            batch = requests[first : first + concurrency]
            output_tokens = batch[0].output_tokens
            if self.timed_decodes:
                report.seconds += self._extrapolate(batch, output_tokens, self.timed_decodes)
            else:
                report.seconds += self._time_batch(batch, output_tokens)
            report.output_tokens += len(batch) * output_tokens
        return report

    def logprobs(self, adapter: Path, token_ids: list[int]) -> list[float]:
        model = reference.load_peft(self.setup.model_path(), adapter, dtype=torch.bfloat16)
        return list(reference.logprobs(model, token_ids).tolist())

    def _extrapolate(self, batch: Sequence[Request], output_tokens: int, decodes: int) -> float:
        self._time_batch(batch, 1 + decodes)  # each new length of the context is slow once
        prefill_seconds = self._time_batch(batch, 1)
        decode_seconds = (self._time_batch(batch, 1 + decodes) - prefill_seconds) / decodes
        return prefill_seconds + decode_seconds * (output_tokens - 1)

    def _time_batch(self, batch: Sequence[Request], output_tokens: int) -> float:
        prompts = torch.tensor([request.prompt for request in batch], device=self.setup.device)
        start = time.perf_counter()
        sequences = self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[peft_name(request.adapter) for request in batch],
            min_new_tokens=output_tokens,
            max_new_tokens=output_tokens,
            do_sample=False,
            pad_token_id=0,
        ).cpu()
        assert sequences.shape[1] == prompts.shape[1] + output_tokens
        return time.perf_counter() - start


@dataclass(eq=False)
class VisionTransformers(Contender):
    """Runs a vision model in this process, in float32, which PyTorch multiplies fastest."""

    _model: Any = field(init=False)
    _processor: Any = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        self._model = reference.load_base(self.setup.model_path())
        self._processor = AutoProcessor.from_pretrained(self.setup.model_path())

    def first_chat_token(self, messages: list[dict[str, Any]]) -> None:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        inputs = self._processor.apply_chat_template(messages, return_tensors="pt", **options)
        self._model.generate(**inputs, max_new_tokens=1, do_sample=False)


@dataclass(eq=False)
class SentenceTransformers(Contender):
    """Encodes all texts in one call in this process, without adapters."""

    _model: Any = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        from sentence_transformers import SentenceTransformer  # the GPU benchmarks do without it

        self._model = SentenceTransformer(str(self.setup.model_path()), device="cpu")

    def embed(self, texts: Sequence[str], adapters: Sequence[Path | None], concurrency: int) -> int:
        return len(self._model.encode(texts))


@dataclass(eq=False)
class OnnxRuntime(Contender):
    """Encodes and pools texts in this process, in float32 and without adapters.

    Like sentence-transformers, it sorts the texts by length, so batches have little padding."""

    repository: str = ""  # the model's ONNX export on the Hub
    batch_size: int = 8
    _session: Any = field(init=False)

    def start(self, adapters: Sequence[Path]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.setup.threads
        file = hf_hub_download(self.repository, "onnx/model.onnx")
        self._session = onnxruntime.InferenceSession(file, options)

    def embed(self, texts: Sequence[str], adapters: Sequence[Path | None], concurrency: int) -> int:
        by_length = sorted(texts, key=lambda text: text.count(" "))
        embeddings = []
        for first in range(0, len(by_length), self.batch_size):
            batch = by_length[first : first + self.batch_size]
            inputs = self.setup.tokenizer(batch, padding=True, return_tensors="np")
            [hidden_states] = self._session.run(None, dict(inputs))
            mask = inputs["attention_mask"][..., None]
            embeddings += list((hidden_states * mask).sum(axis=1) / mask.sum(axis=1))
        return len(embeddings)


def load_peft_model(setup: Setup, adapters: Sequence[Path]) -> Any:
    """Loads the benchmark's model in bfloat16, with each adapter under its `peft_name`."""
    first, *others = adapters
    options = {"autocast_adapter_dtype": False, "torch_device": setup.device}
    model = PeftModel.from_pretrained(
        setup.load_in_transformers(), first, peft_name(first), **options
    )
    for adapter in others:
        model.load_adapter(adapter, peft_name(adapter), **options)
    return model.eval()


def peft_name(adapter: Path | None) -> str:
    return f"{adapter.parent.name}-{adapter.name}" if adapter else "__base__"


def _make(output: Path, *command: object) -> None:
    """Runs a command, unless its output exists."""
    if not output.exists():
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
