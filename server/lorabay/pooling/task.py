"""What a base model or an adapter can be asked for besides text: embeddings, classes and scores."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.proto.shard_pb2 import Classifier, Tasks, TextSettings

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Task:
    """How hidden states become an answer: by each of these in turn."""

    info: Tasks = field(default_factory=Tasks)  # what the router must know
    modes: tuple[PoolingMode, ...] = ()  # side by side. Without any, each token has its own answer
    uses_pooler: bool = False  # `TargetModules.pooler`, and then tanh
    uses_score: bool = False  # `TargetModules.score`
    ends_with_tanh: bool = False
    # In place of all that: the first's logit after the last token, less the second's if any.
    yes_no_token_ids: tuple[int, ...] = ()
    # Only where there is a vision tower.
    image_processor: ImageProcessor | None = field(default=None, repr=False)

    @staticmethod
    def classifying(classifier: Classifier, is_encoder: bool, text: TextSettings | None) -> "Task":
        """As transformers' classes for sequences and for tokens do."""
        info = Tasks(classifier=classifier, text=text)
        if classifier.is_per_token:
            return Task(info, uses_score=True)
        return Task(info, ("cls" if is_encoder else "lasttoken",), is_encoder, uses_score=True)

    def with_info(self, **fields: Any) -> "Task":
        """With these fields of `info` replaced."""
        return replace(self, info=Tasks(**{f.name: v for f, v in self.info.ListFields()} | fields))

    def without_pooling(self, reason: str) -> "Task":
        """It pools nothing."""
        info = Tasks(
            pooling_refusal=reason,
            generates=self.info.generates,
            invocation_tokens=self.info.invocation_tokens,
        )
        return Task(info).with_images_of(self)

    def with_images_of(self, other: "Task") -> "Task":
        task = replace(self, image_processor=other.image_processor)
        refusal = other.info.image_refusal
        return task.with_info(image_refusal=refusal) if refusal else task

    def identity(self) -> bytes:
        """Returns what an adapter's digest covers of its task."""
        # Batch outputs store digests, so this text stays fixed whatever the fields are called.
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
