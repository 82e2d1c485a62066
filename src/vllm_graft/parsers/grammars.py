"""Grammars, in llguidance's dialect of Lark, for the formats that the parsers read."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_graft.parsers.values import choices_of, properties_of, resolved, types_of

# With free whitespace, a model can fill its whole budget with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_ANY = "(?s:.*)"


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]
    strict: bool  # if not, keywords that cannot be enforced are ignored


def json_rule(schema: Any, strict: bool = True) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not strict}})


def regex_rule(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.S) + "/"


def choice_rule(choices: Sequence[str]) -> str:
    if not choices:
        raise ValueError("there is nothing to choose from")
    return "(" + " | ".join(_literal(choice) for choice in choices) + ")"


def whole(rule: str) -> str:
    return f"start: {rule}"


def json_calls(tools: Sequence[Tool], several: bool) -> str:
    """For a model with no format of its own: a list of names with arguments."""
    rules = [
        f"arguments{n}: {json_rule({'type': 'object'} | tool.parameters, tool.strict)}" for n, tool in enumerate(tools)
    ]
    heads = [_literal(f'{{"name": {json.dumps(tool.name)}, "arguments": ') for tool in tools]
    rules.append("call: " + " | ".join(f'{head} arguments{n} "}}"' for n, head in enumerate(heads)))
    return "\n".join([whole('"[" call (", " call)* "]"' if several else '"[" call "]"'), *rules])


def xml_calls(tools: Sequence[Tool], tags: tuple[int, int], several: bool, forced: bool, answer: str | None) -> str:
    """Calls alone if `forced`; else calls or an `answer` that fits that rule; else any text, then perhaps calls."""
    start = "calls" if forced else "calls | answer" if answer else "TEXT? calls?"
    rules = [whole(start), f"TEXT: /{_ANY}/", *([f"answer: {answer}"] if answer else [])]
    rules.append('calls: call ("\\n" call)*' if several else "calls: call")
    functions = " | ".join(f"function{n}" for n in range(len(tools)))
    rules.append(f'call: <[{tags[0]}]> "\\n<function=" ({functions}) "</function>\\n" <[{tags[1]}]>')
    for n, tool in enumerate(tools):
        required, body = resolved(tool.parameters, tool.parameters).get("required"), [_literal(f"{tool.name}>\n")]
        for m, (key, schema) in enumerate(properties_of(tool.parameters).items()):
            repeat = "" if isinstance(required, list) and key in required else "?"
            body.append(f"({_literal(f'<parameter={key}>' + chr(10))} value{n}x{m}){repeat}")
            rules.append(_value_rules(f"value{n}x{m}", schema, tool))
        rules.append(f"function{n}: {' '.join(body)}")
    return "\n".join(rules)


def _value_rules(name: str, schema: Any, tool: Tool) -> str:
    """A value with its closing tag. Strings are bare text, and all else is JSON."""
    end, own = _literal("\n</parameter>\n"), resolved(schema, tool.parameters)
    if choices := choices_of(own):
        return f"{name}: {choice_rule([c if isinstance(c, str) else json.dumps(c) for c in choices])} {end}"
    if "string" not in (types_of(own, tool.parameters) or {"string"}):
        definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
        return f"{name}: {name}json {end}\n{name}json: {json_rule(own | definitions, tool.strict)}"
    conditions = [f"~/{_ANY}<\\/parameter>{_ANY}/"]
    if tool.strict and ("minLength" in own or "maxLength" in own):
        conditions.append(regex_rule(f"(?s:.{{{own.get('minLength', 0)},{own.get('maxLength', '')}}})"))
    if tool.strict and isinstance(pattern := own.get("pattern"), str):
        before, after = ("" if pattern.startswith("^") else _ANY), ("" if pattern.endswith("$") else _ANY)
        conditions.append(regex_rule(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
    return f"{name}[lazy]: (/{_ANY}/ & {' & '.join(conditions)}) {end}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
