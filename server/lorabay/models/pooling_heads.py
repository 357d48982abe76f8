"""Reads how a model embeds or classifies, and the small layers that follow pooling."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from loguru import logger
from torch import Tensor

from lorabay.layers.target_modules import SCORE_NAMES, PoolerModules, TargetModule, TargetModules
from lorabay.model_loader import custom_code
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.quantization.base import WeightRole
from lorabay.model_loader.weights import WeightLoader
from lorabay.ops.quantized import dequantize
from lorabay.pooling.classifiers import is_token_classifier, read_classifier
from lorabay.pooling.sentence_transformers import (
    DenseModule,
    read_classifier_text_settings,
    read_modules,
)
from lorabay.pooling.task import PoolerNorm, PoolerSpec, Task
from lorabay.pooling.text_settings import HIDDEN_STATES, read_text_settings
from lorabay.proto.shard_pb2 import Embedder, Tasks
from lorabay.utils.errors import StartupError, TaskError
from lorabay.utils.files import MODULES


class PoolingBody(NamedTuple):
    """The model whose hidden states are pooled."""

    target_modules: TargetModules
    hidden_size: int
    has_lm_head: bool
    pooler: PoolerSpec | None  # only an encoder has one


class PoolingHeads(NamedTuple):
    """The base model's task and heads. `TargetModules` has fields of the same names."""

    task: Task
    score: TargetModule | None = None
    pooler: PoolerModules | None = None
    pad_token_id: int | None = None

    @property
    def modules(self) -> list[TargetModule]:
        return [head for head in (self.score, *(self.pooler or ())) if head]

    def added_to(self, target_modules: TargetModules) -> TargetModules:
        return replace(target_modules, by_index=[*target_modules, *self.modules], **self._asdict())


def load_pooling_heads(
    model: PoolingBody, checkpoint: Checkpoint, weights: WeightLoader
) -> PoolingHeads:
    """Reads the heads, and numbers them after the model's own target modules.

    If the model's pooling is not supported, it only generates. Without an LM head it is refused.
    """
    if checkpoint.pooling_refusal and not model.has_lm_head:
        raise StartupError(checkpoint.pooling_refusal)
    try:
        custom_code.check_pooling(checkpoint.config_dict)
    except StartupError as error:
        if not model.has_lm_head:
            raise
        # Remote code would compute other hidden states. Without heads, no adapter pools either.
        return PoolingHeads(_only_generating(model.target_modules.task, str(error)))

    hidden_size = model.hidden_size
    pad_token_id = _pad_token_id(checkpoint.hf_config)
    index = len(model.target_modules)
    pooler = _read_pooler(weights, model.pooler, index + 1, hidden_size) if model.pooler else None
    try:
        task, score = _read_task(model, checkpoint, weights, pad_token_id, pooler)
    except TaskError as error:
        if not model.has_lm_head:
            raise StartupError(str(error)) from error
        task = _only_generating(Task(Tasks(generates=True)), str(error))
        score = None
    if checkpoint.pooling_refusal:
        # An adapter that brings its own head or modules does not need the missing files.
        task = _only_generating(task, checkpoint.pooling_refusal)

    score_head = _head(index, SCORE_NAMES[0], score, hidden_size)
    return PoolingHeads(task, score_head, pooler, pad_token_id)


def _read_task(
    model: PoolingBody,
    checkpoint: Checkpoint,
    weights: WeightLoader,
    pad_token_id: int | None,
    pooler: PoolerModules | None,
) -> tuple[Task, DenseModule | None]:
    """Returns the task, and the layer that it uses as `score`."""
    directory = checkpoint.directory
    hidden_size = model.hidden_size
    is_encoder = pooler is not None
    is_per_token = is_token_classifier(checkpoint.hf_config.architectures)
    if is_per_token is None:
        task, score = _read_embedder(directory, hidden_size, model.has_lm_head, is_encoder)
        if max(task.yes_no_token_ids, default=0) >= model.target_modules.vocab_size:
            raise TaskError("its LogitScore names a token that the model lacks")
        return task, score

    task_type = "TOKEN_CLS" if is_per_token else "SEQ_CLS"
    if refusal := model.target_modules.classifier_refusals.get(task_type):
        raise TaskError(f"the model is a classifier, but {refusal}")
    saved_layers = (_read_score(weights, name, hidden_size) for name in SCORE_NAMES)
    score = next(filter(None, saved_layers), None)
    if not score:
        raise TaskError("the model's weights have no classification head")
    classifier = read_classifier(directory, len(score.weight), is_per_token, pad_token_id)
    task = Task.classifying(classifier, model.pooler, read_classifier_text_settings(directory))
    if pooler and task.uses_pooler and not pooler.dense.outputs:
        raise TaskError(f"the model's weights lack {pooler.dense.name} of its classification head")
    return task, score


def _read_embedder(
    directory: Path, hidden_size: int, generates: bool, is_encoder: bool
) -> tuple[Task, DenseModule | None]:
    """Follows sentence-transformers' files, or else pools as is usual for this kind of model."""
    if task_and_score := read_modules(directory, hidden_size, generates):
        return task_and_score
    if is_encoder:
        logger.info("The model has no {}, so an embedding is the normalised mean", MODULES)
    embedder = Embedder(
        dimensions=hidden_size, normalizes=True, is_last_token=not is_encoder, include_prompt=True
    )
    text = read_text_settings(directory, HIDDEN_STATES)
    info = Tasks(generates=generates, embedder=embedder, text=text)
    return Task(info, ("mean" if is_encoder else "lasttoken",)), None


def _only_generating(task: Task, reason: str) -> Task:
    logger.warning("The model only generates: {}", reason)
    return task.without_pooling(reason)


def _pad_token_id(hf_config: Any) -> int | None:
    for config in (getattr(hf_config, "text_config", None), hf_config):
        token_id = getattr(config, "pad_token_id", None)
        if type(token_id) is int and token_id >= 0:
            return token_id
    return None


def _head(index: int, name: str, layer: DenseModule | None, hidden_size: int) -> TargetModule:
    """Makes a head's target module. A missing head has 0 outputs, so an adapter can supply it."""
    weight, bias = layer or (torch.empty(0, hidden_size), None)
    return TargetModule(index, name, "head", tuple(weight.shape), weight.clone, bias)


def _read_pooler(
    weights: WeightLoader, spec: PoolerSpec, index: int, hidden_size: int
) -> PoolerModules:
    layer = _read_layer(weights, spec.name, hidden_size, spec.has_bias, "auxiliary")
    norm = _read_norm(weights, spec.norm, index + 1, hidden_size) if spec.norm else None
    return PoolerModules(spec, _head(index, spec.name, layer, hidden_size), norm)


def _read_norm(weights: WeightLoader, norm: PoolerNorm, index: int, size: int) -> TargetModule:
    """Reads a LayerNorm. If the checkpoint has no head, it is as transformers initialises it."""

    def read(name: str, default: Tensor) -> Tensor:
        return weights.tensors.read(name, (size,)).float() if name in weights.tensors else default

    weight = read(f"{norm.name}.weight", torch.ones(size))
    bias = read(f"{norm.name}.bias", torch.zeros(size)) if norm.has_bias else None
    return TargetModule(index, norm.name, "norm", (size,), weight.clone, bias)


def _read_score(weights: WeightLoader, name: str, inputs: int) -> DenseModule | None:
    # With bitsandbytes, transformers leaves the last layer unquantised only if it has no bias.
    has_bias = f"{name}.bias" in weights.tensors
    return _read_layer(weights, name, inputs, has_bias, "auxiliary" if has_bias else None)


def _read_layer(
    weights: WeightLoader, name: str, inputs: int, has_bias: bool, role: WeightRole | None
) -> DenseModule | None:
    tensors = weights.tensors
    if f"{name}.weight" not in tensors:
        return None
    # A quantised weight is stored flat. Only a pooler is ever quantised, and it is square.
    shape = tensors.shape(f"{name}.weight")
    outputs = shape[0] if shape[1:] == [inputs] else inputs
    weight = dequantize(*weights.read(name, (outputs, inputs), role))
    bias = None
    if has_bias and f"{name}.bias" in tensors:
        bias = tensors.read(f"{name}.bias", (outputs,)).float()
    return DenseModule(weight.float(), bias)
