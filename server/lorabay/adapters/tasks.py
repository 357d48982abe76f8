"""What an adapter can be asked for: by its config, its head and the other files in its folder."""

from dataclasses import replace

from lorabay.adapters.layouts import one_expert
from lorabay.adapters.saved import Module, Saved
from lorabay.errors import AdapterError, StartError, TaskError, abridge
from lorabay.files import ADAPTER_CONFIG, CONFIG, ENCODING_CONFIG
from lorabay.models import custom_code
from lorabay.models.heads import labels_tokens
from lorabay.models.sites import Site, Sites
from lorabay.tasks import Task
from lorabay.tasks.classifiers import read_classifier, read_pad_token
from lorabay.tasks.fields import Fields
from lorabay.tasks.sentence_transformers import read_chain, read_classifier_text_settings
from lorabay.tasks.text_settings import CLASS_LOGITS, HIDDEN_STATES, read_text_settings


def read_task(saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    """Leaves in `modules` only the heads that the task uses, and adds a Dense module as one."""
    try:
        task_type = saved.config.classifying_task or _implied_task_type(saved, modules, sites)
        if task_type:
            task = _classifier(task_type, saved, modules, sites)
        else:
            task = _other(saved, modules, sites)
    except TaskError as error:
        raise AdapterError(str(error)) from error
    if sites.pooler and not task.uses_pooler:
        modules.pop(sites.pooler.name, None)
    task = _with_own_image_processor(task.with_images_of(sites.task), saved)
    if tokens := saved.config.invocation_tokens:
        _check_activated(saved, modules, sites)
        task = task.telling(invocation_tokens=tokens)
    return task


def _implied_task_type(saved: Saved, modules: dict[str, Module], sites: Sites) -> str | None:
    """Finds what a saved head is for, if the adapter's config has no such `task_type`.

    TRL's recipe for a reward model sets none. PEFT then records the model's class, and
    sentence-transformers its own name for the task."""
    if not sites.score or sites.score.name not in modules:
        return None
    auto_mapping = Fields(ADAPTER_CONFIG, saved.config.fields).within("auto_mapping")
    is_per_token = labels_tokens([auto_mapping.get("base_model_class", str, "")])
    if is_per_token is not None:
        return "TOKEN_CLS" if is_per_token else "SEQ_CLS"
    transformer_task = Fields.read(saved.folder, ENCODING_CONFIG).get("transformer_task", str)
    return "SEQ_CLS" if transformer_task in CLASS_LOGITS.transformer_tasks else None


def _with_own_image_processor(task: Task, saved: Saved) -> Task:
    """An adapter whose processor cannot be used still serves text."""
    if not task.image_processor:
        return task
    try:
        return replace(task, image_processor=task.image_processor.for_adapter(saved.folder))
    except TaskError as error:
        return task.telling(image_refusal=str(error))


def _classifier(kind: str, saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    base = sites.task.info
    if not sites.score:
        raise TaskError(f"task_type is {kind}, but {base.pooling_refusal}")
    _check_own_config(saved)
    is_per_token = kind == "TOKEN_CLS"
    classifier = base.classifier if base.HasField("classifier") and sites.task.uses_score else None
    is_inherited = classifier is not None and classifier.is_per_token == is_per_token
    count = _outputs(modules, sites.score, may_inherit=is_inherited)
    if not count:
        raise TaskError(f"task_type is {kind}, but it saves no `score` or `classifier`")
    if (
        sites.pooler
        and not is_per_token
        and _outputs(modules, sites.pooler) != sites.pooler.shape[1]
    ):
        raise TaskError(
            f"neither it nor the base model has a fitting {sites.pooler.name}; "
            "add that to modules_to_save"
        )
    text = read_classifier_text_settings(saved.folder)
    if text is None and classifier and base.HasField("text"):
        text = base.text
    is_encoder = sites.pooler is not None
    pad_token = None if is_encoder or is_per_token else read_pad_token(saved.folder)
    own = read_classifier(
        saved.folder, count, is_per_token, sites.pad_token_id, classifier, pad_token
    )
    return Task.classifying(own, is_encoder, text)


def _check_own_config(saved: Saved) -> None:
    """Refuses to pool if a saved config.json shows that other code did so in training."""
    config = Fields.read(saved.folder, CONFIG)
    validated = {
        "architectures": [str(name) for name in config.get("architectures", list, [])],
        "text_config": config.within("text_config").values,
    }
    try:
        custom_code.check_pooling(config.values | validated)
    except StartError as error:
        raise TaskError(f"as the adapter saved it, {error}") from error


def _outputs(modules: dict[str, Module], site: Site, may_inherit: bool = True) -> int:
    weight = modules.get(site.name, Module([])).own_weight
    if weight is None or weight.dim() != 2:
        return site.shape[0] if may_inherit else 0
    if weight.shape[1] != site.shape[1]:
        raise TaskError(f"{site.name} does not fit the model's {site.shape[1]} features")
    return len(weight)


def _other(saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    """Without files of sentence-transformers, it has the base model's task."""
    base, score = sites.task, sites.score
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
        chain = read_chain(saved.folder, score.shape[1], base.info.generates)
        task, dense = chain or (_inherited(saved, modules, sites), None)
        if max(task.verdict_tokens, default=0) >= sites.vocabulary_size:
            raise TaskError("its LogitScore names a token that the base model lacks")
    except TaskError as error:
        if not base.info.generates:
            raise
        return base.refusing(str(error))
    if dense:
        modules[score.name] = Module([], private_weight=dense.weight, bias=dense.bias)
    return task


def _inherited(saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    """Returns the base model's task, with the adapter's own prompts, labels and padding."""
    base = sites.task
    if base.info.HasField("classifier") and base.uses_score:
        kind = "TOKEN_CLS" if base.info.classifier.is_per_token else "SEQ_CLS"
        return _classifier(kind, saved, modules, sites)
    text = read_text_settings(saved.folder, HIDDEN_STATES)
    return base if text is None else base.telling(text=text)


def _check_activated(saved: Saved, modules: dict[str, Module], sites: Sites) -> None:
    """Whatever else an aLoRA changed, PEFT would change before the invocation too."""
    if saved.config.fields.get("task_type") != "CAUSAL_LM" or not sites.task.info.generates:
        raise AdapterError("it sets alora_invocation_tokens, which needs task_type CAUSAL_LM")
    if not sites.can_start_midway:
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
