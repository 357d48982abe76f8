"""A classifier's labels and activation. PEFT saves neither, but a folder may have a config.json."""

from pathlib import Path

from lorabay.errors import TaskError
from lorabay.files import CONFIG, PROMPTS_CONFIG
from lorabay.proto.shard_pb2 import Classifier
from lorabay.tasks.fields import Fields

_LABEL_BYTES = 256
# By transformers' `problem_type`, and by the class that sentence-transformers names.
_ACTIVATIONS = {
    "regression": Classifier.IDENTITY,
    "multi_label_classification": Classifier.SIGMOID,
    "Identity": Classifier.IDENTITY,
    "Sigmoid": Classifier.SIGMOID,
    "Softmax": Classifier.SOFTMAX,
}


def read_classifier(
    folder: Path,
    count: int,
    is_per_token: bool,
    pad_token_id: int | None,
    base: Classifier | None = None,
) -> Classifier:
    """Without a config of its own, a head is taken for a tuned copy of `base`, if it is like it."""
    config = Fields.read(folder, CONFIG)
    names, own_pad = config.within("id2label"), config.get("pad_token_id", int, -1)
    labels = [names.text(str(n), _LABEL_BYTES) or f"LABEL_{n}" for n in range(count)]
    is_alike = base and (len(base.labels), base.is_per_token) == (count, is_per_token)
    inherited = base if is_alike else None
    if not names.values and inherited:
        labels = list(inherited.labels)
    elif len(names.values) not in (0, count):
        raise TaskError(
            f"id2label in {CONFIG} has {len(names.values)} labels, but the head has {count}"
        )
    return Classifier(
        labels=labels,
        activation=read_activation(folder, count, inherited),
        is_per_token=is_per_token,
        pad_token_id=own_pad if 0 <= own_pad < 2**31 else pad_token_id,
    )


def read_activation(
    folder: Path, count: int, base: Classifier | None = None
) -> Classifier.Activation:
    """By default, that of transformers' pipeline."""
    config = Fields.read(folder, CONFIG)
    places = [
        (Fields.read(folder, PROMPTS_CONFIG), "activation_fn"),
        (config.within("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
        (config, "problem_type"),
    ]
    for fields, key in places:
        name = fields.get(key, str, "").rpartition(".")[2]
        if name in _ACTIVATIONS:
            return _ACTIVATIONS[name]
        if name == "single_label_classification":
            base = None
        elif name:
            raise fields.refusal(key)
    usual = Classifier.SIGMOID if count == 1 else Classifier.SOFTMAX
    return base.activation if base else usual
