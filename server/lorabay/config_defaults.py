"""Has transformers complete a model's config: its defaults, and today's spelling of old fields.

In a shard this runs confined, while torch loads. With torch in sight, transformers' configs would
add over four seconds to the start and 90 MB to the shard."""

from typing import Any

Fields = dict[str, Any]


def with_defaults(fields: Fields) -> Fields:
    """Only transformers' own classes run, never those of `auto_map`."""
    from transformers import AutoConfig

    try:
        complete: Fields = AutoConfig.for_model(**fields).to_dict()
    except Exception as error:  # its checks raise nearly any kind
        raise ValueError(" ".join(str(error).split())) from error
    return complete


if __name__ == "__confined__":
    with_defaults({"model_type": "llama"})  # imports all it needs before the config arrives
