"""Finds an adapter's task from its config, its head and the other files in its directory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lorabay.adapters.formats.expert_layouts import one_expert
from lorabay.adapters.formats.peft_adapter import PeftAdapter, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.model_loader import custom_code
from lorabay.pooling.classifiers import is_token_classifier, read_classifier, read_pad_token
from lorabay.pooling.sentence_transformers import read_classifier_text_settings, read_modules
from lorabay.pooling.task import PoolerSpec, Task
from lorabay.pooling.text_settings import CLASS_LOGITS, HIDDEN_STATES, read_text_settings
from lorabay.utils.errors import AdapterError, StartupError, TaskError, abridge
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG, SENTENCE_BERT_CONFIG
from lorabay.utils.json_config import JsonConfig

Modules = Mapping[str, PeftModule]


class AdapterTask(NamedTuple):
    task: Task
    # The adapter's modules, with only the heads that the task uses. A Dense module of
    # sentence-transformers is among them as the score head.
    modules: Modules


def read_task(adapter: PeftAdapter, modules: Modules, target_modules: TargetModules) -> AdapterTask:
    """Returns what an adapter can be asked for, and which modules serve that."""
    try:
        task_type = adapter.config.classifying_task or _implied_task_type(
            adapter, modules, target_modules
        )
        if task_type:
            task = _classifier_task(task_type, adapter, modules, target_modules)
        else:
            task, modules = _task_without_type(adapter, modules, target_modules)
    except TaskError as error:
        raise AdapterError(str(error)) from error

    pooler = target_modules.pooler
    if pooler and not task.uses_pooler:
        unused = {module.name for module in pooler}
        modules = {name: module for name, module in modules.items() if name not in unused}
    task = _with_image_processor(task.with_images_of(target_modules.task), adapter)
    if adapter.config.invocation_tokens:
        _check_alora(adapter, modules, target_modules)
        task = task.with_info(invocation_tokens=adapter.config.invocation_tokens)
    return AdapterTask(task, modules)


def _implied_task_type(
    adapter: PeftAdapter, modules: Modules, target_modules: TargetModules
) -> str | None:
    """Finds what a saved head is for, if the adapter's config has no such `task_type`.

    TRL's recipe for a reward model sets none. PEFT then records the model's class, and
    sentence-transformers its own name for the task."""
    if not target_modules.score or target_modules.score.name not in modules:
        return None
    auto_mapping = JsonConfig(ADAPTER_CONFIG, adapter.config.fields).within("auto_mapping")
    is_per_token = is_token_classifier([auto_mapping.get("base_model_class", str, "")])
    if is_per_token is not None:
        return "TOKEN_CLS" if is_per_token else "SEQ_CLS"
    sentence_bert_config = JsonConfig.read(adapter.directory, SENTENCE_BERT_CONFIG)
    transformer_task = sentence_bert_config.get("transformer_task", str)
    return "SEQ_CLS" if transformer_task in CLASS_LOGITS.transformer_tasks else None


def _with_image_processor(task: Task, adapter: PeftAdapter) -> Task:
    """Applies the adapter's image processor. If that is unusable, the adapter still serves text."""
    if not task.image_processor:
        return task
    try:
        return replace(task, image_processor=task.image_processor.for_adapter(adapter.directory))
    except TaskError as error:
        return task.with_info(image_refusal=str(error))


def _classifier_task(
    task_type: str, adapter: PeftAdapter, modules: Modules, target_modules: TargetModules
) -> Task:
    base_info = target_modules.task.info
    if not target_modules.score:
        raise TaskError(f"task_type is {task_type}, but {base_info.pooling_refusal}")
    if refusal := target_modules.classifier_refusals.get(task_type):
        raise TaskError(f"task_type is {task_type}, but {refusal}")
    _check_saved_model_config(adapter)
    is_per_token = task_type == "TOKEN_CLS"
    base_classifier = None
    if base_info.HasField("classifier") and target_modules.task.uses_score:
        base_classifier = base_info.classifier
    may_inherit = base_classifier is not None and base_classifier.is_per_token == is_per_token
    num_labels = _num_outputs(modules, target_modules.score, may_inherit)
    if not num_labels:
        raise TaskError(f"task_type is {task_type}, but it saves no `score` or `classifier`")

    text_settings = read_classifier_text_settings(adapter.directory)
    if text_settings is None and base_classifier and base_info.HasField("text"):
        text_settings = base_info.text
    pooler = target_modules.pooler
    pad_token = None if pooler or is_per_token else read_pad_token(adapter.directory)
    classifier = read_classifier(
        adapter.directory,
        num_labels,
        is_per_token,
        target_modules.pad_token_id,
        base_classifier,
        pad_token,
    )
    if not pooler:
        return Task.classifying(classifier, None, text_settings)
    task = Task.classifying(classifier, _with_saved_mode(pooler.spec, adapter), text_settings)
    if task.uses_pooler and _num_outputs(modules, pooler.dense) != pooler.dense.shape[1]:
        raise TaskError(
            f"neither it nor the base model has a fitting {pooler.dense.name}; "
            "add that to modules_to_save"
        )
    return task


def _with_saved_mode(pooler: PoolerSpec, adapter: PeftAdapter) -> PoolerSpec:
    """Pools as the adapter was trained to, if it saved a config.json that tells."""
    if not pooler.mode_field:
        return pooler
    config = JsonConfig.read(adapter.directory, CONFIG)
    mode = config.get(pooler.mode_field, str, pooler.mode)
    if mode not in ("cls", "mean"):
        raise config.refusal(pooler.mode_field)
    return replace(pooler, mode=mode)


def _check_saved_model_config(adapter: PeftAdapter) -> None:
    """Refuses to pool if a saved config.json shows that custom code did so in training."""
    config = JsonConfig.read(adapter.directory, CONFIG)
    validated = {
        "architectures": [str(name) for name in config.get("architectures", list, [])],
        "text_config": config.within("text_config").values,
    }
    try:
        custom_code.check_pooling(config.values | validated)
    except StartupError as error:
        raise TaskError(f"as the adapter saved it, {error}") from error


def _num_outputs(modules: Modules, head: TargetModule, may_inherit: bool = True) -> int:
    """Returns the outputs of the adapter's head, or else of the base model's if it may use that."""
    weight = modules[head.name].saved_weight if head.name in modules else None
    if weight is None or weight.dim() != 2:
        return head.shape[0] if may_inherit else 0
    if weight.shape[1] != head.shape[1]:
        raise TaskError(f"{head.name} does not fit the model's {head.shape[1]} features")
    return len(weight)


def _task_without_type(
    adapter: PeftAdapter, modules: Modules, target_modules: TargetModules
) -> AdapterTask:
    """Reads the task from sentence-transformers' files, or else inherits the base model's."""
    base_task = target_modules.task
    score = target_modules.score
    if not score:
        return AdapterTask(base_task, modules)
    if head := modules.get(score.name):
        fits_base_task = base_task.uses_score and _num_outputs(modules, score) == score.shape[0]
        if not fits_base_task:
            raise TaskError(
                f"it saves {abridge(head.keys)}, but task_type in {ADAPTER_CONFIG} is neither "
                "SEQ_CLS nor TOKEN_CLS"
            )
    try:
        _check_saved_model_config(adapter)
        declared = read_modules(adapter.directory, score.shape[1], base_task.info.generates)
        task, dense = declared or (_inherited_task(adapter, modules, target_modules), None)
        if max(task.yes_no_token_ids, default=0) >= target_modules.vocab_size:
            raise TaskError("its LogitScore names a token that the base model lacks")
    except TaskError as error:
        if not base_task.info.generates:
            raise
        return AdapterTask(base_task.without_pooling(str(error)), modules)
    if dense:
        dense_head = PeftModule([], private_weight=dense.weight, bias=dense.bias)
        modules = {**modules, score.name: dense_head}
    return AdapterTask(task, modules)


def _inherited_task(adapter: PeftAdapter, modules: Modules, target_modules: TargetModules) -> Task:
    """Returns the base model's task, with the adapter's own prompts, labels and padding."""
    base_task = target_modules.task
    if base_task.info.HasField("classifier") and base_task.uses_score:
        task_type = "TOKEN_CLS" if base_task.info.classifier.is_per_token else "SEQ_CLS"
        return _classifier_task(task_type, adapter, modules, target_modules)
    text_settings = read_text_settings(adapter.directory, HIDDEN_STATES)
    return base_task if text_settings is None else base_task.with_info(text=text_settings)


def _check_alora(adapter: PeftAdapter, modules: Modules, target_modules: TargetModules) -> None:
    """Refuses an aLoRA that has more than plain LoRA on linear layers.

    PEFT would apply any other change before the invocation too."""
    is_causal_lm = adapter.config.fields.get("task_type") == "CAUSAL_LM"
    if not is_causal_lm or not target_modules.task.info.generates:
        raise AdapterError("it sets alora_invocation_tokens, which needs task_type CAUSAL_LM")
    if not target_modules.supports_alora:
        raise AdapterError("it sets alora_invocation_tokens, and this model has no usable cache")
    if method := adapter.config.residual_init:
        raise AdapterError(
            f"it sets alora_invocation_tokens, which is not supported with {method!r}"
        )
    for name, module in modules.items():
        is_linear = not (module.is_embedding or module.is_parameter or one_expert(name))
        extras = (
            module.saved_weight,
            module.bias,
            module.magnitude,
            module.trainable_tokens,
            module.layout,
        )
        if not is_linear or any(extra is not None for extra in extras):
            raise AdapterError(
                f"it sets alora_invocation_tokens, and so can have nothing but plain LoRA on "
                f"linear layers, unlike {name}"
            )
