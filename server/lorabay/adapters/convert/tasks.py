"""What an adapter can be asked for: by its config, its head and the other files in its directory."""

from dataclasses import replace

from lorabay.adapters.formats.expert_layouts import one_expert
from lorabay.adapters.formats.peft_adapter import PeftAdapter, PeftModule
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.model_loader import custom_code
from lorabay.pooling.classifiers import is_token_classifier, read_classifier, read_pad_token
from lorabay.pooling.sentence_transformers import read_classifier_text_settings, read_modules
from lorabay.pooling.task import Task
from lorabay.pooling.text_settings import CLASS_LOGITS, HIDDEN_STATES, read_text_settings
from lorabay.utils.errors import AdapterError, StartupError, TaskError, abridge
from lorabay.utils.files import ADAPTER_CONFIG, CONFIG, SENTENCE_BERT_CONFIG
from lorabay.utils.json_config import JsonConfig


def read_task(
    saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> Task:
    """Leaves in `modules` only the heads that the task uses, and adds a Dense module as one."""
    try:
        task_type = saved.config.classifying_task or _implied_task_type(
            saved, modules, target_modules
        )
        if task_type:
            task = _classifier(task_type, saved, modules, target_modules)
        else:
            task = _other(saved, modules, target_modules)
    except TaskError as error:
        raise AdapterError(str(error)) from error
    if target_modules.pooler and not task.uses_pooler:
        modules.pop(target_modules.pooler.name, None)
    task = _with_own_image_processor(task.with_images_of(target_modules.task), saved)
    if tokens := saved.config.invocation_tokens:
        _check_activated(saved, modules, target_modules)
        task = task.with_info(invocation_tokens=tokens)
    return task


def _implied_task_type(
    saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> str | None:
    """Finds what a saved head is for, if the adapter's config has no such `task_type`.

    TRL's recipe for a reward model sets none. PEFT then records the model's class, and
    sentence-transformers its own name for the task."""
    if not target_modules.score or target_modules.score.name not in modules:
        return None
    auto_mapping = JsonConfig(ADAPTER_CONFIG, saved.config.fields).within("auto_mapping")
    is_per_token = is_token_classifier([auto_mapping.get("base_model_class", str, "")])
    if is_per_token is not None:
        return "TOKEN_CLS" if is_per_token else "SEQ_CLS"
    transformer_task = JsonConfig.read(saved.directory, SENTENCE_BERT_CONFIG).get(
        "transformer_task", str
    )
    return "SEQ_CLS" if transformer_task in CLASS_LOGITS.transformer_tasks else None


def _with_own_image_processor(task: Task, saved: PeftAdapter) -> Task:
    """An adapter whose processor cannot be used still serves text."""
    if not task.image_processor:
        return task
    try:
        return replace(task, image_processor=task.image_processor.for_adapter(saved.directory))
    except TaskError as error:
        return task.with_info(image_refusal=str(error))


def _classifier(
    kind: str, saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> Task:
    base = target_modules.task.info
    if not target_modules.score:
        raise TaskError(f"task_type is {kind}, but {base.pooling_refusal}")
    _check_own_config(saved)
    is_per_token = kind == "TOKEN_CLS"
    classifier = (
        base.classifier if base.HasField("classifier") and target_modules.task.uses_score else None
    )
    is_inherited = classifier is not None and classifier.is_per_token == is_per_token
    count = _outputs(modules, target_modules.score, may_inherit=is_inherited)
    if not count:
        raise TaskError(f"task_type is {kind}, but it saves no `score` or `classifier`")
    if (
        target_modules.pooler
        and not is_per_token
        and _outputs(modules, target_modules.pooler) != target_modules.pooler.shape[1]
    ):
        raise TaskError(
            f"neither it nor the base model has a fitting {target_modules.pooler.name}; "
            "add that to modules_to_save"
        )
    text = read_classifier_text_settings(saved.directory)
    if text is None and classifier and base.HasField("text"):
        text = base.text
    is_encoder = target_modules.pooler is not None
    pad_token = None if is_encoder or is_per_token else read_pad_token(saved.directory)
    own = read_classifier(
        saved.directory, count, is_per_token, target_modules.pad_token_id, classifier, pad_token
    )
    return Task.classifying(own, is_encoder, text)


def _check_own_config(saved: PeftAdapter) -> None:
    """Refuses to pool if a saved config.json shows that other code did so in training."""
    config = JsonConfig.read(saved.directory, CONFIG)
    validated = {
        "architectures": [str(name) for name in config.get("architectures", list, [])],
        "text_config": config.within("text_config").values,
    }
    try:
        custom_code.check_pooling(config.values | validated)
    except StartupError as error:
        raise TaskError(f"as the adapter saved it, {error}") from error


def _outputs(modules: dict[str, PeftModule], site: TargetModule, may_inherit: bool = True) -> int:
    weight = modules.get(site.name, PeftModule([])).own_weight
    if weight is None or weight.dim() != 2:
        return site.shape[0] if may_inherit else 0
    if weight.shape[1] != site.shape[1]:
        raise TaskError(f"{site.name} does not fit the model's {site.shape[1]} features")
    return len(weight)


def _other(
    saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> Task:
    """Without files of sentence-transformers, it has the base model's task."""
    base, score = target_modules.task, target_modules.score
    if not score:
        return base
    if (head := modules.get(score.name)) and not (
        base.uses_score and _outputs(modules, score) == score.shape[0]
    ):
        raise TaskError(
            f"it saves {abridge(head.keys)}, but task_type in {ADAPTER_CONFIG} is neither "
            "SEQ_CLS nor TOKEN_CLS"
        )
    try:
        _check_own_config(saved)
        chain = read_modules(saved.directory, score.shape[1], base.info.generates)
        task, dense = chain or (_inherited(saved, modules, target_modules), None)
        if max(task.yes_no_token_ids, default=0) >= target_modules.vocab_size:
            raise TaskError("its LogitScore names a token that the base model lacks")
    except TaskError as error:
        if not base.info.generates:
            raise
        return base.without_pooling(str(error))
    if dense:
        modules[score.name] = PeftModule([], private_weight=dense.weight, bias=dense.bias)
    return task


def _inherited(
    saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> Task:
    """Returns the base model's task, with the adapter's own prompts, labels and padding."""
    base = target_modules.task
    if base.info.HasField("classifier") and base.uses_score:
        kind = "TOKEN_CLS" if base.info.classifier.is_per_token else "SEQ_CLS"
        return _classifier(kind, saved, modules, target_modules)
    text = read_text_settings(saved.directory, HIDDEN_STATES)
    return base if text is None else base.with_info(text=text)


def _check_activated(
    saved: PeftAdapter, modules: dict[str, PeftModule], target_modules: TargetModules
) -> None:
    """Whatever else an aLoRA changed, PEFT would change before the invocation too."""
    if (
        saved.config.fields.get("task_type") != "CAUSAL_LM"
        or not target_modules.task.info.generates
    ):
        raise AdapterError("it sets alora_invocation_tokens, which needs task_type CAUSAL_LM")
    if not target_modules.supports_alora:
        raise AdapterError("it sets alora_invocation_tokens, and this model has no usable cache")
    if method := saved.config.subtraction:
        raise AdapterError(f"it sets alora_invocation_tokens, which cannot go with {method!r}")
    for name, module in modules.items():
        others = module.own_weight, module.bias, module.magnitude, module.tokens, module.layout
        is_linear = not (module.is_embedding or module.is_parameter or one_expert(name))
        if not is_linear or any(each is not None for each in others):
            raise AdapterError(
                f"it sets alora_invocation_tokens, and so can have nothing but plain LoRA on "
                f"linear layers, unlike {name}"
            )
