"""Reads how sentence-transformers tokenises a text, and which output of the model it takes."""

from dataclasses import dataclass
from pathlib import Path

from lorabay.pooling import verdicts
from lorabay.proto.shard_pb2 import TextSettings
from lorabay.utils import files
from lorabay.utils.json_config import JsonConfig

# sentence-transformers has these prompts even if its file lists none.
_BUILT_IN_PROMPTS = ("query", "document")


@dataclass(frozen=True)
class TransformerOutput:
    """An output that lorabay computes, in the terms of sentence_bert_config.json."""

    transformer_tasks: tuple[str, ...]
    method_output_name: str
    module_output_name: str


HIDDEN_STATES = TransformerOutput(("feature-extraction",), "last_hidden_state", "token_embeddings")
CLASS_LOGITS = TransformerOutput(("sequence-classification",), "logits", "scores")
TOKEN_LOGITS = TransformerOutput(("text-generation", "any-to-any"), "logits", "causal_logits")


def read_text_settings(directory: Path, output: TransformerOutput) -> TextSettings | None:
    """Reads the settings that apply to every text, and refuses files that ask for another output.

    Returns None without a modules.json, since sentence-transformers then reads none of them."""
    if not (directory / files.MODULES).is_file():
        return None
    transformer = _read_transformer_config(directory)
    model = _read_model_config(directory)
    modality = _check_output(transformer, output)
    tokenizer = _read_tokenizer_settings(directory, transformer)
    processing = transformer.within("processing_kwargs")
    processing.check(verdicts.PROCESSING_KWARGS)
    template = processing.within("chat_template")
    template.check_arguments(verdicts.CHAT_TEMPLATE_KWARGS)

    prompts = model.within("prompts")
    max_length = tokenizer.get("model_max_length", int | float, 0)
    return TextSettings(
        # A tokenizer that has no limit states a huge one.
        max_seq_length=int(max_length) if 0 < max_length < 2**31 else None,
        truncates_left=tokenizer.get("truncation_side", str) == "left",
        prompts={name: prompts.text(name) or "" for name in prompts.values if name.isprintable()},
        default_prompt_name=model.text("default_prompt_name"),
        do_lower_case=transformer.get("do_lower_case", bool),
        is_message="message" in transformer.within("modality_config").values,
        has_content_parts=modality.get("format", str) == "structured",
        add_generation_prompt=template.get("add_generation_prompt", bool),
    )


def _read_transformer_config(directory: Path) -> JsonConfig:
    names = (files.SENTENCE_BERT_CONFIG, *files.OLD_SENTENCE_BERT_CONFIGS)
    present = (name for name in names if (directory / name).is_file())
    config = JsonConfig.read(directory, next(present, files.SENTENCE_BERT_CONFIG))
    config.check(verdicts.TRANSFORMER)
    _arguments(config, "model_args", "model_kwargs").check_arguments(verdicts.MODEL_KWARGS)
    _arguments(config, "config_args", "config_kwargs").check_arguments(verdicts.CONFIG_KWARGS)
    return config


def _arguments(config: JsonConfig, old_key: str, new_key: str) -> JsonConfig:
    """Returns the arguments under either key. sentence-transformers prefers the old one."""
    return config.within(old_key if old_key in config.values else new_key)


def _read_model_config(directory: Path) -> JsonConfig:
    config = JsonConfig.read(directory, files.PROMPTS_CONFIG)
    config.check(verdicts.MODEL)
    config.check_value("model_type", ["SentenceTransformer", "CrossEncoder"])
    prompt_names = [*_BUILT_IN_PROMPTS, *config.within("prompts").values]
    config.check_value("default_prompt_name", prompt_names)
    return config


def _check_output(transformer: JsonConfig, output: TransformerOutput) -> JsonConfig:
    """Refuses a config that asks for another output, and returns its modality for texts."""
    transformer.check_value("transformer_task", output.transformer_tasks)
    transformer.check_value("module_output_name", [output.module_output_name])
    modalities = transformer.within("modality_config")
    if modalities.values and not modalities.values.keys() & {"message", "text"}:
        raise transformer.refusal("modality_config")
    # With an entry for messages, every text becomes one.
    modality = modalities.within("message" if "message" in modalities.values else "text")
    modality.check(verdicts.MODALITY)
    modality.check_value("format", ["auto", "flat", "structured"])
    modality.check_value("method", ["forward"])
    name = output.method_output_name
    modality.check_value("method_output_name", [name, [name]])
    return modality


def _read_tokenizer_settings(directory: Path, transformer: JsonConfig) -> JsonConfig:
    """Returns the tokenizer's config, with what the transformer's config overrides."""
    arguments = _arguments(transformer, "tokenizer_args", "processor_kwargs")
    arguments.check_arguments(verdicts.PROCESSOR_KWARGS)
    max_length = arguments.number("model_max_length", 1) or transformer.number("max_seq_length", 1)
    overrides = {
        "model_max_length": max_length,
        "truncation_side": arguments.get("truncation_side", str),
    }
    saved = JsonConfig.read_tokenizer_config(directory)
    given = {key: value for key, value in overrides.items() if value is not None}
    return JsonConfig(saved.name, saved.values | given)
