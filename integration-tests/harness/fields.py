"""Lists the fields that a client library can send, and those that the server declares."""

import collections.abc
import types
import typing

import typing_extensions


def declared_fields(document, route):
    """Returns the dotted path of every field in the OpenAPI schema of a route's JSON body."""

    def paths(schema, prefix):
        if "$ref" in schema:
            yield from paths(
                document["components"]["schemas"][schema["$ref"].split("/")[-1]], prefix
            )
        for keyword in ("allOf", "anyOf", "oneOf"):
            for part in schema.get(keyword, []):
                yield from paths(part, prefix)
        if schema.get("items"):
            yield from paths(schema["items"], prefix)
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name
            yield from paths(inner, f"{prefix}{name}.")

    content = document["paths"][route]["post"]["requestBody"]["content"]
    return set(paths(content["application/json"]["schema"], ""))


def fields_of(typed_dict):
    return typing_extensions.get_type_hints(typed_dict)


def _is_union(annotation):
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _is_list(annotation):
    origin = typing.get_origin(annotation)
    if origin is None or origin is typing.Literal or _is_union(annotation):
        return False
    return not issubclass(origin, collections.abc.Mapping)


def examples(annotation):
    """Returns values of a type, of which at least one turns a field of that type on."""
    arguments = [argument for argument in typing.get_args(annotation) if argument is not type(None)]
    if typing_extensions.is_typeddict(annotation):
        fields = {name: examples(hint) for name, hint in fields_of(annotation).items()}
        first = {name: values[0] for name, values in fields.items()}
        return [first | {name: value} for name, values in fields.items() for value in values]
    if typing.get_origin(annotation) is typing.Literal:
        return arguments
    if _is_union(annotation):
        return [value for argument in arguments for value in examples(argument)]
    if _is_list(annotation):
        return [[value] for value in examples(arguments[0])]
    return {bool: [True, False], int: [2], float: [0.5], str: ["x"]}.get(annotation, [{"a": "x"}])


def required_fields(typed_dict):
    """Builds the smallest instance of a `TypedDict`, with `type` and `call_id` if it has them."""
    hints = typing_extensions.get_type_hints(typed_dict, include_extras=True)
    required = [name for name in hints if typing.get_origin(hints[name]) is typing.Required]
    fields = fields_of(typed_dict)
    instance = {}
    for name in sorted(fields.keys() & {*required, "type", "call_id"}):
        is_object = typing_extensions.is_typeddict(fields[name])
        instance[name] = required_fields(fields[name]) if is_object else examples(fields[name])[0]
    return instance


def objects_in(annotation, depth=0):
    """Yields each `TypedDict` that a type allows, with the number of lists that enclose it."""
    if typing_extensions.is_typeddict(annotation):
        yield annotation, depth
    elif _is_union(annotation):
        for argument in typing.get_args(annotation):
            yield from objects_in(argument, depth)
    elif _is_list(annotation):
        yield from objects_in(typing.get_args(annotation)[0], depth + 1)
