"""Computes the expected logprobs with transformers and PEFT themselves."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from peft import PeftConfig, PeftModel, load_peft_weights

from lorabay.client.verification.predictions import Continuation, Position, Prediction
from lorabay.utils.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([^@]+))?(?:@(.+))?")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_HUB_FILES = ("adapter_*", "*token*", "vocab.json", "merges.txt", "chat_template.jinja")
_VOCABULARY_WEIGHT = re.compile(
    r"(embed_tokens|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


@dataclass(frozen=True)
class ReferenceOptions:
    dtype: str = "float32"
    device: str = "cpu"


class Reference:
    """Holds an adapter's config and tokenizer. The weights are loaded only by `score`."""

    def __init__(self, adapter: str, model_id: str, options: ReferenceOptions) -> None:
        self._model_id = model_id
        self._options = options
        with _reporting(f"PEFT cannot load {adapter}"):
            self._directory = _adapter_directory(adapter)
            config = PeftConfig.from_pretrained(self._directory)
        if config.is_prompt_learning or config.task_type not in (None, "CAUSAL_LM"):
            raise UserError(f"{adapter} is not an adapter of weights for text generation")
        self.invocation_ids = list(getattr(config, "alora_invocation_tokens", None) or [])
        has_tokenizer = any((self._directory / name).exists() for name in _TOKENIZER_FILES)
        source = self._directory if has_tokenizer else model_id
        with _reporting(f"transformers cannot load the tokenizer of {source}"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )

    def score(self, continuations: Sequence[Continuation]) -> list[Position]:
        """Reads the server's tokens with the base model, and then with the adapter on it.

        PEFT's `disable_adapter` would not do, since PiSSA and trained biases overwrite weights."""
        with _reporting(f"PEFT cannot load {self._directory}"):
            weights = load_peft_weights(str(self._directory), device="cpu")
        with _reporting(f"transformers cannot run {self._model_id}"):
            is_multimodal = any(".language_model." in key for key in weights)
            model = self._load_base_model(is_multimodal)
            base_vocab_size = model.get_input_embeddings().num_embeddings
            vocab_size = _saved_vocab_size(weights) or base_vocab_size
            if vocab_size != base_vocab_size:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            _check_token_ids(continuations, vocab_size)
            base = [_predict(model, item, base_vocab_size) for item in continuations]
        with _reporting(f"PEFT cannot run {self._directory} on {self._model_id}"):
            # PEFT otherwise skips tensors that fit no module. After a resize, though, it saves
            # duplicates that this check refuses.
            check = {"strict_adapter_check": "error"} if vocab_size == base_vocab_size else {}
            model = PeftModel.from_pretrained(model, self._directory, **check).eval()
            peft = [_predict(model, item, vocab_size) for item in continuations]
        return [
            Position(item.context(index), served, item.served_base[index], *expected)
            for item, peft_row, base_row in zip(continuations, peft, base, strict=True)
            for index, (served, *expected) in enumerate(
                zip(item.served, peft_row, base_row, strict=True)
            )
            if served
        ]

    def _load_base_model(self, is_multimodal: bool) -> Any:
        auto_class: Any = transformers.AutoModelForCausalLM
        if is_multimodal:
            auto_class = transformers.AutoModelForImageTextToText
        model = auto_class.from_pretrained(
            self._model_id, dtype=getattr(torch, self._options.dtype), trust_remote_code=False
        )
        return model.to(self._options.device).eval()


def _saved_vocab_size(weights: dict[str, torch.Tensor]) -> int | None:
    """Returns the rows of an adapter's saved embedding or head, to which its base is resized."""
    sizes = (len(tensor) for key, tensor in weights.items() if _VOCABULARY_WEIGHT.search(key))
    return next(sizes, None)


@torch.no_grad()
def _predict(model: Any, continuation: Continuation, vocab_size: int) -> list[Prediction]:
    """Returns the model's prediction at each position, for the tokens that the server named."""
    num_positions = len(continuation.served)
    input_ids = torch.tensor([continuation.context(num_positions - 1)], device=model.device)
    logits = model(input_ids=input_ids, use_cache=False).logits[0, -num_positions:, :vocab_size]
    if not logits.isfinite().any(dim=-1).all() or logits.isnan().any():
        raise UserError("its logits are not finite")
    predictions = []
    for index, logprobs in enumerate(logits.float().log_softmax(dim=-1).cpu()):
        best = int(logprobs.argmax())
        # A token that the adapter added is as unlikely as any to the base model.
        lowest = float(logprobs.min())
        by_token = {
            token_id: float(logprobs[token_id]) if token_id < vocab_size else lowest
            for token_id in {best, *continuation.named_tokens(index)}
        }
        predictions.append(Prediction(best, by_token))
    return predictions


def _check_token_ids(continuations: Sequence[Continuation], vocab_size: int) -> None:
    largest = max(max(continuation.token_ids) for continuation in continuations)
    if largest >= vocab_size:
        raise UserError(
            f"it has {vocab_size} tokens, and the server used token {largest}. "
            "Is --model-id the server's model?"
        )


def _adapter_directory(adapter: str) -> Path:
    """Returns the adapter's directory, after downloading it if it is a Hub id."""
    directory = Path(adapter)
    hub_id = _HUB_ID.fullmatch(adapter)
    if hub_id and not directory.exists():
        repo_id, subfolder, revision = hub_id.groups()
        patterns = [str(Path(subfolder or "", pattern)) for pattern in _HUB_FILES]
        snapshot = huggingface_hub.snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=None if subfolder else "*/*",
        )
        directory = Path(snapshot, subfolder or "")
    # PEFT would look on the Hub for a missing file.
    if not (directory / "adapter_config.json").is_file():
        raise UserError("it is not a directory or Hub repository with an adapter_config.json")
    if not any(directory.glob("adapter_model.*")):
        raise UserError("it has no adapter_model.safetensors")
    return directory


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """Reports any error of the libraries, which raise many types for a bad file."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{failure}: {' '.join(str(error).split())}") from error
