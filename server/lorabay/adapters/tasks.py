"""What an adapter can be asked for: by its config, its head and the other files in its folder."""

from lorabay.adapters.layouts import one_expert
from lorabay.adapters.saved import Module, Saved
from lorabay.errors import AdapterError, TaskError, abridge
from lorabay.files import ADAPTER_CONFIG
from lorabay.models.sites import Site, Sites
from lorabay.tasks import Task
from lorabay.tasks.classifiers import read_classifier
from lorabay.tasks.sentence_transformers import read_chain, read_text_settings


def read_task(saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    """Leaves in `modules` only the heads that the task uses, and adds a Dense module as one."""
    try:
        task = (
            _classifier(saved, modules, sites)
            if saved.config.classifying_task
            else _other(saved, modules, sites)
        )
    except TaskError as error:
        raise AdapterError(str(error)) from error
    if sites.pooler and not task.uses_pooler:
        modules.pop(sites.pooler.name, None)
    task = task.with_images_of(sites.task)
    if tokens := saved.config.invocation_tokens:
        _check_activated(saved, modules, sites)
        task = task.telling(invocation_tokens=tokens)
    return task


def _classifier(saved: Saved, modules: dict[str, Module], sites: Sites) -> Task:
    kind, base = saved.config.classifying_task, sites.task.info
    if not sites.score:
        raise TaskError(f"task_type is {kind}, but {base.pooling_refusal}")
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
    text = read_text_settings(saved.folder) or (base.text if classifier else None)
    own = read_classifier(saved.folder, count, is_per_token, sites.pad_token_id, classifier)
    return Task.classifying(own, sites.pooler is not None, text)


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
        task, dense = read_chain(saved.folder, score.shape[1], base.info.generates) or (base, None)
        if max(task.verdict_tokens, default=0) >= sites.vocabulary_size:
            raise TaskError("its LogitScore names a token that the base model lacks")
    except TaskError as error:
        if not base.info.generates:
            raise
        return base.refusing(str(error))
    if dense:
        modules[score.name] = Module([], private_weight=dense.weight, bias=dense.bias)
    return task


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
