"""Describes the task of a base model or an adapter: generating, embedding or classifying."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.proto.shard_pb2 import Classifier, Tasks, TextSettings

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class PoolerNorm:
    """A LayerNorm that follows the pooler's activation."""

    name: str
    epsilon: float
    has_bias: bool


@dataclass(frozen=True)
class PoolerSpec:
    """Describes the square layer with which an encoder's classifier begins.

    The defaults are BERT's."""

    name: str
    has_bias: bool = True
    activation: Callable[[Tensor], Tensor] = torch.tanh
    norm: PoolerNorm | None = None
    mode: PoolingMode = "cls"  # how a classifier of sequences pools before this layer
    mode_field: str | None = None  # the field of config.json that chooses `mode`, if one does
    in_token_classifier: bool = False  # whether a classifier of tokens has the layer too


@dataclass(frozen=True)
class Task:
    """How hidden states become an embedding or logits. The fields apply in their order."""

    info: Tasks = field(default_factory=Tasks)  # what the router must know
    # The modes' results are concatenated. Without any, each token has its own output.
    modes: tuple[PoolingMode, ...] = ()
    uses_pooler: bool = False  # `TargetModules.pooler`, with its activation and any norm
    uses_score: bool = False  # `TargetModules.score`
    ends_with_tanh: bool = False
    # A reranker may use the LM head instead: the last token's "yes" logit, less any "no" logit.
    yes_no_token_ids: tuple[int, ...] = ()
    # Set only for a model with a vision tower.
    image_processor: ImageProcessor | None = field(default=None, repr=False)

    @staticmethod
    def classifying(
        classifier: Classifier, pooler: PoolerSpec | None, text: TextSettings | None
    ) -> "Task":
        """Returns the task of transformers' classes for sequence and for token classification.

        Only an encoder has a `pooler`."""
        info = Tasks(classifier=classifier, text=text)
        if classifier.is_per_token:
            uses_pooler = pooler is not None and pooler.in_token_classifier
            return Task(info, uses_pooler=uses_pooler, uses_score=True)
        mode: PoolingMode = pooler.mode if pooler else "lasttoken"
        return Task(info, modes=(mode,), uses_pooler=pooler is not None, uses_score=True)

    def with_info(self, **changes: Any) -> "Task":
        """Returns a copy in which these fields of `info` are replaced."""
        current = {descriptor.name: value for descriptor, value in self.info.ListFields()}
        return replace(self, info=Tasks(**current | changes))

    def without_pooling(self, reason: str) -> "Task":
        """Returns a copy that refuses pooling requests for this reason."""
        info = Tasks(
            pooling_refusal=reason,
            generates=self.info.generates,
            invocation_tokens=self.info.invocation_tokens,
        )
        return Task(info).with_images_of(self)

    def with_images_of(self, source: "Task") -> "Task":
        """Returns a copy that takes or refuses images as `source` does."""
        task = replace(self, image_processor=source.image_processor)
        refusal = source.info.image_refusal
        return task.with_info(image_refusal=refusal) if refusal else task

    def identity(self) -> bytes:
        """Returns the bytes that the task adds to an adapter's digest.

        Batch outputs store digests, so the text below stays fixed whatever the fields are called.
        `info` includes the messages of its refusals, so rewording one changes a digest too."""
        pooling = (
            f"Task(info=, modes={self.modes!r}, uses_pooler={self.uses_pooler}, "
            f"uses_score={self.uses_score}, ends_with_tanh={self.ends_with_tanh}, "
            f"verdict_tokens={self.yes_no_token_ids!r})"
        )
        return (
            self.info.SerializeToString(deterministic=True)
            + pooling.encode()
            + (self.image_processor.settings.encode() if self.image_processor else b"")
        )
