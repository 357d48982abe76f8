"""A native model's own task, and the sites of the small layers that follow pooling."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from lorabay.errors import StartError, TaskError
from lorabay.files import MODULES
from lorabay.models.sites import SCORE_NAMES, Site, Sites
from lorabay.models.weights import Weights
from lorabay.ops.quantized import dense
from lorabay.proto.shard_pb2 import Embedder, Tasks
from lorabay.tasks import Task
from lorabay.tasks.classifiers import read_classifier
from lorabay.tasks.sentence_transformers import Dense, read_chain, read_classifier_text_settings
from lorabay.tasks.text_settings import HIDDEN_STATES, read_text_settings


def with_heads(
    sites: Sites, config: Any, folder: Path, weights: Weights, pooler_name: str | None
) -> Sites:
    """Only an encoder has a `pooler_name`. A layer that the checkpoint lacks has no outputs."""
    hidden_size, generates = sites.tokens.shape[1], sites.head is not sites.tokens
    pads = (
        getattr(each, "pad_token_id", None)
        for each in (getattr(config, "text_config", None), config)
    )
    pad_token_id = next((id for id in pads if type(id) is int and id >= 0), None)
    pooler = _read(weights, pooler_name, hidden_size) if pooler_name else None
    try:
        if (is_per_token := labels_tokens(config.architectures)) is None:
            task, score = _embedder(folder, hidden_size, generates, is_encoder=bool(pooler_name))
        else:
            saved = (_read(weights, name, hidden_size) for name in SCORE_NAMES)
            score = next(filter(None, saved), None)
            if not score or (pooler_name and not is_per_token and not pooler):
                raise TaskError("the model's weights have no classification head")
            classifier = read_classifier(folder, len(score.weight), is_per_token, pad_token_id)
            text = read_classifier_text_settings(folder)
            task = Task.classifying(classifier, bool(pooler_name), text)
        if max(task.verdict_tokens, default=0) >= sites.vocabulary_size:
            raise TaskError("its LogitScore names a token that the model lacks")
    except TaskError as error:
        if not generates:
            raise StartError(str(error)) from error
        logger.warning("The model only generates: {}", error)
        task, score = Task(Tasks(generates=True)).refusing(str(error)), None

    def site(index: int, name: str, layer: Dense | None) -> Site:
        weight, bias = layer or (torch.empty(0, hidden_size), None)
        return Site(index, name, "head", tuple(weight.shape), weight.clone, bias)

    heads = [site(len(sites), SCORE_NAMES[0], score)]
    heads += [site(len(sites) + 1, pooler_name, pooler)] if pooler_name else []
    return replace(
        sites,
        by_index=[*sites, *heads],
        score=heads[0],
        pooler=heads[1] if pooler_name else None,
        task=task,
        pad_token_id=pad_token_id,
    )


def labels_tokens(architectures: list[str] | None) -> bool | None:
    """None for a model that is no classifier."""
    kinds = {"SequenceClassification": False, "TokenClassification": True}
    return next((kinds[k] for name in architectures or [] for k in kinds if name.endswith(k)), None)


def _embedder(
    folder: Path, hidden_size: int, generates: bool, is_encoder: bool
) -> tuple[Task, Dense | None]:
    if chain := read_chain(folder, hidden_size, generates):
        return chain
    if is_encoder:
        logger.info("The model has no {}, so an embedding is the normalised mean", MODULES)
    embedder = Embedder(
        dimensions=hidden_size, normalizes=True, is_last_token=not is_encoder, include_prompt=True
    )
    text = read_text_settings(folder, HIDDEN_STATES)
    info = Tasks(generates=generates, embedder=embedder, text=text)
    return Task(info, ("mean" if is_encoder else "lasttoken",)), None


def _read(weights: Weights, name: str, inputs: int) -> Dense | None:
    if f"{name}.weight" not in (tensors := weights.tensors):
        return None
    # A quantised one is flat, and is only ever a pooler.
    shape = tensors.shape(f"{name}.weight")
    outputs = shape[0] if shape[1:] == [inputs] else inputs
    has_bias = f"{name}.bias" in tensors
    # transformers spares the last layer from bitsandbytes only if its last parameter is the weight.
    weight = dense(*weights.read(name, (outputs, inputs), "auxiliary" if has_bias else None))
    return Dense(
        weight.float(), tensors.read(f"{name}.bias", (outputs,)).float() if has_bias else None
    )
