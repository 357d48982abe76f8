"""Has transformers complete a model's config: its defaults, and today's spelling of old fields.

In a shard this runs confined, while torch loads. With torch in sight, transformers' configs would
add over four seconds to the start and 90 MB to the shard."""

import copy
import re
from typing import Any

ConfigDict = dict[str, Any]


def with_defaults(fields: ConfigDict) -> ConfigDict:
    """Only transformers' own classes run, never those of `auto_map`."""
    from transformers import AutoConfig

    tried: set[str] = set()
    fields = {key: value for key, value in fields.items() if (key, value) != ("rope_theta", None)}
    while True:
        try:
            complete: ConfigDict = AutoConfig.for_model(**copy.deepcopy(fields)).to_dict()
        except Exception as error:  # its checks raise nearly any kind
            key = re.search(r"for field '(\w+)'", str(error))
            if not key or key[1] in tried:
                raise ValueError(" ".join(str(error).split())) from error
            tried.add(key[1])
            fields = _retyped(fields, key[1])
        else:
            return complete


def _retyped(fields: ConfigDict, key: str) -> ConfigDict:
    """Its types are strict, but tools that rewrite JSON make 30 of 30.0, and null of a default."""
    fields = {k: _retyped(v, key) if k == "text_config" and v else v for k, v in fields.items()}
    match fields.get(key):
        case None:
            fields.pop(key, None)
        case int(number) if type(number) is int:
            fields[key] = float(number)
        case float(number) if number.is_integer():
            fields[key] = int(number)
    return fields


if __name__ == "__sandboxed__":
    with_defaults({"model_type": "llama"})  # imports all it needs before the config arrives
