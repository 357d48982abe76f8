"""A native model's own task, and the sites of the small layers that follow pooling."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from lorabay.layers.target_modules import SCORE_NAMES, TargetModule, TargetModules
from lorabay.model_loader.weights import WeightLoader
from lorabay.ops.quantized import dequantize
from lorabay.pooling.classifiers import is_token_classifier, read_classifier
from lorabay.pooling.sentence_transformers import (
    DenseModule,
    read_classifier_text_settings,
    read_modules,
)
from lorabay.pooling.task import Task
from lorabay.pooling.text_settings import HIDDEN_STATES, read_text_settings
from lorabay.proto.shard_pb2 import Embedder, Tasks
from lorabay.utils.errors import StartupError, TaskError
from lorabay.utils.files import MODULES


def with_pooling_heads(
    target_modules: TargetModules,
    config: Any,
    folder: Path,
    weights: WeightLoader,
    pooler_name: str | None,
) -> TargetModules:
    """Only an encoder has a `pooler_name`. A layer that the checkpoint lacks has no outputs."""
    hidden_size, generates = (
        target_modules.embed_tokens.shape[1],
        target_modules.lm_head is not target_modules.embed_tokens,
    )
    pads = (
        getattr(each, "pad_token_id", None)
        for each in (getattr(config, "text_config", None), config)
    )
    pad_token_id = next((id for id in pads if type(id) is int and id >= 0), None)
    pooler = _read(weights, pooler_name, hidden_size) if pooler_name else None
    try:
        if (is_per_token := is_token_classifier(config.architectures)) is None:
            task, score = _embedder(folder, hidden_size, generates, is_encoder=bool(pooler_name))
        else:
            saved = (_read(weights, name, hidden_size) for name in SCORE_NAMES)
            score = next(filter(None, saved), None)
            if not score or (pooler_name and not is_per_token and not pooler):
                raise TaskError("the model's weights have no classification head")
            classifier = read_classifier(folder, len(score.weight), is_per_token, pad_token_id)
            text = read_classifier_text_settings(folder)
            task = Task.classifying(classifier, bool(pooler_name), text)
        if max(task.yes_no_token_ids, default=0) >= target_modules.vocab_size:
            raise TaskError("its LogitScore names a token that the model lacks")
    except TaskError as error:
        if not generates:
            raise StartupError(str(error)) from error
        logger.warning("The model only generates: {}", error)
        task, score = Task(Tasks(generates=True)).without_pooling(str(error)), None

    def site(index: int, name: str, layer: DenseModule | None) -> TargetModule:
        weight, bias = layer or (torch.empty(0, hidden_size), None)
        return TargetModule(index, name, "head", tuple(weight.shape), weight.clone, bias)

    heads = [site(len(target_modules), SCORE_NAMES[0], score)]
    heads += [site(len(target_modules) + 1, pooler_name, pooler)] if pooler_name else []
    return replace(
        target_modules,
        by_index=[*target_modules, *heads],
        score=heads[0],
        pooler=heads[1] if pooler_name else None,
        task=task,
        pad_token_id=pad_token_id,
    )


def _embedder(
    folder: Path, hidden_size: int, generates: bool, is_encoder: bool
) -> tuple[Task, DenseModule | None]:
    if chain := read_modules(folder, hidden_size, generates):
        return chain
    if is_encoder:
        logger.info("The model has no {}, so an embedding is the normalised mean", MODULES)
    embedder = Embedder(
        dimensions=hidden_size, normalizes=True, is_last_token=not is_encoder, include_prompt=True
    )
    text = read_text_settings(folder, HIDDEN_STATES)
    info = Tasks(generates=generates, embedder=embedder, text=text)
    return Task(info, ("mean" if is_encoder else "lasttoken",)), None


def _read(weights: WeightLoader, name: str, inputs: int) -> DenseModule | None:
    if f"{name}.weight" not in (tensors := weights.tensors):
        return None
    # A quantised one is flat, and is only ever a pooler.
    shape = tensors.shape(f"{name}.weight")
    outputs = shape[0] if shape[1:] == [inputs] else inputs
    has_bias = f"{name}.bias" in tensors
    # transformers spares the last layer from bitsandbytes only if its last parameter is the weight.
    weight = dequantize(*weights.read(name, (outputs, inputs), "auxiliary" if has_bias else None))
    return DenseModule(
        weight.float(), tensors.read(f"{name}.bias", (outputs,)).float() if has_bias else None
    )
