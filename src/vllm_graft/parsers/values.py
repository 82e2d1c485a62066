"""Gives a tool's parameters the types that its schema asks for. Values are parsed as data, never evaluated."""

import json
import math
from typing import Any

_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MOST_NODES = 200  # of a schema, visited for one parameter; references can go round in circles


def resolved(schema: Any, root: Any) -> dict[str, Any]:
    """Follows local references. Whatever is not a schema allows everything."""
    for _ in range(16):
        if not (isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str)):
            break
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def properties_of(parameters: Any) -> dict[str, Any]:
    properties = resolved(parameters, parameters).get("properties")
    return properties if isinstance(properties, dict) else {}


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a value may have; none if the schema does not say."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node = resolved(pending.pop(), root)
        named = node.get("type")
        types.update(name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str))
        types.update(_TYPES[type(value)] for value in choices_of(node))
        pending += [
            part for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list) for part in node[key]
        ]
    return types | {"integer"} if "number" in types else types


def choices_of(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def as_json(text: str, types: set[str]) -> str:
    """Text that is no value of a wanted type stays a string, for the tool to complain about."""
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text), parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, float) and value.is_integer() and types and "number" not in types:
        value = int(value)
    if isinstance(value, str) or (types and _TYPES[type(value)] not in types):
        value = text
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
