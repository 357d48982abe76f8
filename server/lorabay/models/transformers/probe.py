"""Probes how a model can be run, by comparing each way with one forward pass without a cache.

Many models are silently wrong with a packed batch, or with a chunk that follows cached tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from lorabay.layers.kv_cache import PerRequestCache
from lorabay.layers.target_modules import TargetModule
from lorabay.models.transformers.loading import as_startup_error, describe_error
from lorabay.models.transformers.lockstep import SharedLayer, run_in_lockstep, wait_for
from lorabay.models.transformers.module_call import PassOutput, has_lm_head
from lorabay.models.transformers.patching import layer_of
from lorabay.models.transformers.stepping import Stepping, steppings
from lorabay.utils.errors import StartupError

# The allowed error of the logprobs: their mean over the vocabulary, at the worst position.
_TOLERANCE = 5e-4
# Some models, such as Pythia, amplify rounding errors beyond that. Their tolerance is this multiple
# of the error that rounding noise on their embeddings causes.
_ROUNDING_FACTOR = 8
_MAX_TOLERANCE = 5e-2


class TextChunk(NamedTuple):
    """A chunk of one of the probe's texts."""

    text: int
    start: int
    end: int


TEXT_LENGTHS = (13, 10)
# These steps cover a prefill after a decode, and a decode after both a prefill and a decode.
STEPS = (
    (TextChunk(0, 0, 5), TextChunk(1, 0, 1)),
    (TextChunk(0, 5, 6), TextChunk(1, 1, 9)),
    (TextChunk(0, 6, 7), TextChunk(1, 9, 10)),
    (TextChunk(0, 7, 13),),
)
_WHOLE_TEXTS = (tuple(TextChunk(text, 0, end) for text, end in enumerate(TEXT_LENGTHS)),)


@dataclass(frozen=True)
class ReferenceRun:
    """Two random texts, and the logits that the model gives each in one pass without a cache."""

    texts: list[list[int]]
    logits: list[Tensor]
    hidden_states: Tensor | None  # of the last text, which has no padding
    tolerance: float

    @staticmethod
    def of(module: Any) -> "ReferenceRun":
        generator = torch.Generator()

        def add_rounding_noise(layer: Any, ids: Any, x: Tensor) -> Tensor:
            ulps = torch.randn(x.shape, generator=generator).to(x.device)
            return x * (1 + torch.finfo(torch.float32).eps * ulps)

        with as_startup_error("transformers cannot run the model"):
            texts = _random_texts(module, generator)
            outputs = run_without_cache(module, texts)
            logits = [output.logits for output in outputs]
            with module.get_input_embeddings().register_forward_hook(add_rounding_noise):
                noisy = run_without_cache(module, texts)
        rounding_error = _error([output.logits for output in noisy], logits)
        tolerance = min(max(_ROUNDING_FACTOR * rounding_error, _TOLERANCE), _MAX_TOLERANCE)
        return ReferenceRun(texts, logits, outputs[-1].hidden_states, tolerance)

    @property
    def hidden_size(self) -> int:
        return 0 if self.hidden_states is None else self.hidden_states.shape[1]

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
    texts = [torch.randint(size, (n,), generator=generator).tolist() for n in TEXT_LENGTHS]
    # Some models skip padding when they count positions, but not once it is in the cache.
    pad_token_id = getattr(config, "pad_token_id", None)
    if pad_token_id in range(config.vocab_size):
        texts[0][2] = pad_token_id
        texts[-1] = [(token + 1) % size if token == pad_token_id else token for token in texts[-1]]
    return texts


def _error(logits: list[Tensor], expected: list[Tensor]) -> float:
    a = torch.cat(logits).float().log_softmax(-1)
    b = torch.cat(expected).float().log_softmax(-1)
    return float((a - b).abs().masked_fill(a == b, 0).mean(-1).max())


def run_without_cache(module: Any, texts: list[list[int]]) -> list[PassOutput]:
    """Returns each text's output, from one pass without a cache."""
    stepping = Stepping(module, "from the start")
    return [stepping.advance(PerRequestCache(), text, len(text)) for text in texts]


def run_in_steps(
    stepping: Stepping, texts: list[list[int]], only: int | None = None
) -> list[Tensor]:
    """Returns the logits of each text, or of `only` one.

    The texts alternate, which shows any state outside the cache."""
    caches = [PerRequestCache() for _ in texts]
    logits: dict[int, list[Tensor]] = defaultdict(list)
    for text, start, end in chain.from_iterable(STEPS if stepping.is_causal else _WHOLE_TEXTS):
        if only in (None, text):
            output = stepping.advance(caches[text], texts[text][start:end], end - start)
            logits[text].append(output.logits)
    return [torch.cat(parts) for parts in logits.values()]


def choose_stepping(module: Any, reference: ReferenceRun) -> Stepping:
    """Returns the fastest way of running one request that agrees with the reference."""

    def find_problem(stepping: Stepping) -> str | None:
        try:
            return reference.mismatch(run_in_steps(stepping, reference.texts))
        except Exception as error:
            return describe_error(error)

    if not has_lm_head(module) and find_problem(Stepping(module, "from the start")):
        encoder = Stepping(module, "as whole texts")
        if problem := find_problem(encoder):
            raise StartupError(f"the model is not deterministic: on a second run, {problem}")
        return encoder
    for stepping in steppings(module):
        if not (problem := find_problem(stepping)):
            return stepping
    raise StartupError(f"the model is not causal: on the start of a text, {problem}")


def works_in_lockstep(
    stepping: Stepping, reference: ReferenceRun, shared: Sequence[TargetModule]
) -> bool:
    """Returns whether the texts' passes can take turns at these layers.

    They cannot if a pass leaves something in the module for a later layer to read."""
    pause = SharedLayer(0, lambda segments, rows: rows)

    def take_turns(layer: Any, args: Any) -> None:
        wait_for(pause, torch.zeros(1))

    texts = reference.texts
    with ExitStack() as hooks:
        for layer in {layer_of(stepping.module, target) for target in shared}:
            hooks.enter_context(layer.register_forward_pre_hook(take_turns))
        runs = [partial(run_in_steps, stepping, texts, only) for only in range(len(texts))]
        results = run_in_lockstep(runs, [None] * len(runs))
    logits = [result[0] for result in results if not isinstance(result, Exception)]
    return len(logits) == len(texts) and not reference.mismatch(logits)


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
