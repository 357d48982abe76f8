"""Probes how a model can be run, by comparing each way with one forward pass without a cache.

Many models are silently wrong with a packed batch, or with a chunk that follows cached tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from lorabay.layers.kv_cache import PerRequestCache
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.models.transformers.batched import CannotBatch, packed_pass
from lorabay.models.transformers.find_targets import name_pattern
from lorabay.models.transformers.loading import as_startup_error, describe_error
from lorabay.models.transformers.patching import layer_of
from lorabay.models.transformers.stepping import Stepping, steppings
from lorabay.ops import AttentionConfig, LayerCache, TokenChunk
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.errors import StartupError

# The allowed error of the logprobs: their mean over the vocabulary, at the worst position.
_TOLERANCE = 5e-4
# Some models, such as Pythia, amplify rounding errors beyond that. Their tolerance is this multiple
# of the error that rounding noise on their embeddings causes.
_ROUNDING_FACTOR = 8
_MAX_TOLERANCE = 5e-2
# These config keys take effect only after more tokens than the probe's texts have.
_UNPROBED_KEYS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")


class _TextChunk(NamedTuple):
    """A chunk of one of the probe's texts."""

    text: int
    start: int
    end: int


_TEXT_LENGTHS = (13, 10)
# These steps cover a prefill after a decode, and a decode after both a prefill and a decode.
_STEPS = (
    (_TextChunk(0, 0, 5), _TextChunk(1, 0, 1)),
    (_TextChunk(0, 5, 6), _TextChunk(1, 1, 9)),
    (_TextChunk(0, 6, 7), _TextChunk(1, 9, 10)),
    (_TextChunk(0, 7, 13),),
)


@dataclass(frozen=True)
class ReferenceRun:
    """Two random texts, and the logits that the model gives each in one pass without a cache."""

    texts: list[list[int]]
    logits: list[Tensor]
    tolerance: float

    @staticmethod
    def of(module: Any) -> "ReferenceRun":
        generator = torch.Generator()

        def add_rounding_noise(layer: Any, ids: Any, x: Tensor) -> Tensor:
            ulps = torch.randn(x.shape, generator=generator).to(x.device)
            return x * (1 + torch.finfo(torch.float32).eps * ulps)

        with as_startup_error("transformers cannot run the model"):
            texts = _random_texts(module, generator)
            logits = run_without_cache(module, texts)
            with module.get_input_embeddings().register_forward_hook(add_rounding_noise):
                rounding_error = _error(run_without_cache(module, texts), logits)
        tolerance = min(max(_ROUNDING_FACTOR * rounding_error, _TOLERANCE), _MAX_TOLERANCE)
        return ReferenceRun(texts, logits, tolerance)

    def mismatch(self, logits: list[Tensor]) -> str | None:
        """Describes how these logits differ from the reference, or returns None if they agree."""
        error = _error(logits, self.logits)
        if error < self.tolerance:
            return None
        return f"its log-probabilities differ by {error:.1e} from those of one whole pass"


def _random_texts(module: Any, generator: torch.Generator) -> list[list[int]]:
    config = module.config.get_text_config(decoder=True)
    # Use only low token ids, since the highest may be placeholders for images.
    size = min(len(module.get_input_embeddings().weight), 256)
    texts = [torch.randint(size, (n,), generator=generator).tolist() for n in _TEXT_LENGTHS]
    # Some models skip padding when they count positions, but not once it is in the cache.
    pad_token_id = getattr(config, "pad_token_id", None)
    if pad_token_id in range(config.vocab_size):
        texts[0][2] = pad_token_id
    return texts


def _error(logits: list[Tensor], expected: list[Tensor]) -> float:
    a = torch.cat(logits).float().log_softmax(-1)
    b = torch.cat(expected).float().log_softmax(-1)
    return float((a - b).abs().masked_fill(a == b, 0).mean(-1).max())


def run_without_cache(module: Any, texts: list[list[int]]) -> list[Tensor]:
    """Returns each text's logits, from one pass without a cache."""
    stepping = Stepping(module, "from the start")
    return [stepping.advance(PerRequestCache(), text, len(text)) for text in texts]


def run_in_steps(stepping: Stepping, texts: list[list[int]]) -> list[Tensor]:
    """Returns each text's logits. The texts alternate, which shows any state outside the cache."""
    caches = [PerRequestCache() for _ in texts]
    logits: list[list[Tensor]] = [[] for _ in texts]
    for step in _STEPS:
        for text, start, end in step:
            logits[text].append(stepping.advance(caches[text], texts[text][start:end], end - start))
    return [torch.cat(parts) for parts in logits]


def choose_stepping(module: Any, reference: ReferenceRun) -> Stepping:
    """Returns the fastest way of running one request that agrees with the reference."""
    for stepping in steppings(module):
        try:
            problem = reference.mismatch(run_in_steps(stepping, reference.texts))
        except Exception as error:
            problem = describe_error(error)
        if not problem:
            return stepping
    raise StartupError(f"the model is not causal: on the start of a text, {problem}")


class BatchingProbe:
    """Checks whether requests can share a pass, on the reference ops with one KV block per text."""

    def __init__(self, module: Any, reference: ReferenceRun) -> None:
        self.attention_configs: list[AttentionConfig] = []  # of each attention call in a pass
        self._module = module
        self._reference = reference
        self._caches: list[Tensor] = []

    def check(self) -> None:
        """Raises `CannotBatch` unless the texts, chunked and packed, match the reference."""
        config = self._module.config.get_text_config(decoder=True)
        for key in _UNPROBED_KEYS:
            if getattr(config, key, None):
                raise CannotBatch(f"its config has {key}")
        logits: list[list[Tensor]] = [[] for _ in _TEXT_LENGTHS]
        for step in _STEPS:
            sizes = [chunk.end - chunk.start for chunk in step]
            parts = self._run(step, range(sum(sizes))).split(sizes)
            for chunk, part in zip(step, parts, strict=True):
                logits[chunk.text].append(part)
        if not self.attention_configs:
            raise CannotBatch("it has no attention that can be replaced")
        if problem := self._reference.mismatch([torch.cat(parts) for parts in logits]):
            raise CannotBatch(problem)

    def find_aligned(self, target_modules: TargetModules) -> list[TargetModule]:
        """Finds the *aligned* layers, whose input has one row for each token, in order.

        Only in those is each row's adapter known.

        The LM head must get one row for each token whose logits are wanted.
        """
        candidates = []
        for target in target_modules:
            has_rows = target.kind in ("linear", "experts") or target is target_modules.embed_tokens
            if has_rows and not target.refusal:
                candidates.append(target)
        texts = [_TextChunk(text, 0, length) for text, length in enumerate(_TEXT_LENGTHS)]
        num_tokens = sum(_TEXT_LENGTHS)
        alone = [self._record_inputs(candidates, [text], [text.end - 1]) for text in texts]
        together = self._record_inputs(candidates, texts, [texts[0].end - 1, num_tokens - 1])

        # Go by name pattern, since an expert may have happened to get every token in this run.
        unaligned = set()
        for target in candidates:
            num_rows = len(texts) if target is target_modules.lm_head else num_tokens
            calls_alone = [inputs[target.index] for inputs in alone]
            if not _is_concatenation(together[target.index], calls_alone, num_rows):
                unaligned.add(name_pattern(target.name))
        return [target for target in candidates if name_pattern(target.name) not in unaligned]

    def _record_inputs(
        self, targets: list[TargetModule], chunks: Sequence[_TextChunk], logits_rows: list[int]
    ) -> dict[int, list[Tensor]]:
        """Runs a pass, and returns a few columns of each call's input, by the target's index."""
        inputs: dict[int, list[Tensor]] = defaultdict(list)

        def record(target: TargetModule, layer: Any, args: Any) -> None:
            rows = args[0].reshape(-1, 1 if target.kind == "embedding" else args[0].shape[-1])
            inputs[target.index].append(rows[:, :16].to(torch.float32, copy=True))

        with ExitStack() as hooks:
            for target in targets:
                layer = layer_of(self._module, target)
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, target)))
            self._run(chunks, logits_rows)
        return inputs

    def _run(self, text_chunks: Sequence[_TextChunk], logits_rows: Sequence[int]) -> Tensor:
        chunks = [
            TokenChunk(self._reference.texts[text][start:end], start, None, [[text]])
            for text, start, end in text_chunks
        ]
        backend = ReferenceBackend(WeightFormat(torch.float32))
        no_adapters = torch.empty(0)
        ops = backend.eager_ops(0, no_adapters, no_adapters)(chunks)
        calls = count()

        def attend(qkv: Tensor, config: AttentionConfig) -> Tensor:
            call = next(calls)
            if call == len(self.attention_configs):
                self.attention_configs.append(config)
                _, block_elements = backend.kv_block_shape(config)
                self._caches.append(torch.zeros(len(_TEXT_LENGTHS), block_elements))
            if config != self.attention_configs[call]:
                raise CannotBatch("its attention changes from pass to pass")
            return ops.attention(qkv.cpu(), config, LayerCache(self._caches[call])).to(qkv.device)

        return packed_pass(self._module, chunks, logits_rows, attend)


def _is_concatenation(calls: list[Tensor], calls_alone: list[list[Tensor]], num_rows: int) -> bool:
    """Returns whether each call in a packed pass got the rows that it got for each text alone."""
    if not calls or any(len(text_calls) != len(calls) for text_calls in calls_alone):
        return False
    for rows, *parts in zip(calls, *calls_alone, strict=True):
        expected = torch.cat(parts)
        if not len(rows) == len(expected) == num_rows:
            return False
        if not (rows - expected).norm() <= 1e-2 * expected.norm():
            return False
    return True


@contextmanager
def in_float32(module: torch.nn.Module) -> Iterator[None]:
    """Runs the module in float32, since rounding to 16 bits would hide a mismatch.

    Each weight is widened only while it is used.
    """
    narrow = [
        (owner, name)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.dtype in (torch.float16, torch.bfloat16)
    ]
    for owner, name in narrow:
        parametrize.register_parametrization(owner, name, _Widen(), unsafe=True)
    try:
        yield
    finally:
        for owner, name in narrow:
            parametrize.remove_parametrizations(owner, name, leave_parametrized=False)


class _Widen(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
