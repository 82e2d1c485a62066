"""How a model's replies are read, and which grammar a request puts on them."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.openai.tool_parsers import ToolParserManager
from vllm.sampling_params import GuidedDecodingParams

from vllm_graft.api.protocol import ChatRequest, Generation, Tool
from vllm_graft.engine.guide import Extras, grammar_of
from vllm_graft.errors import UnsupportedError
from vllm_graft.parsers import grammars, reasoning, whole_calls, xml_calls
from vllm_graft.parsers.events import Parser, Plain

XML_PARSERS = ("qwen3_coder", "qwen3_xml")
REASONING_PARSERS = ("auto", "none", "qwen3", "deepseek_r1")


def answer_grammar(request: Generation) -> str | None:
    schema, kind = request.guided_json, request.response_format and request.response_format.type
    if request.response_format and kind == "json_schema":
        if not request.response_format.json_schema:
            raise ValueError("response_format of type json_schema needs the field json_schema")
        schema = request.response_format.json_schema.schema_
    asked = [schema, request.guided_regex, request.guided_choice, request.guided_grammar]
    if sum(each is not None for each in asked) > 1:
        raise ValueError(
            "give only one of response_format, guided_json, guided_regex, guided_choice and guided_grammar"
        )
    just_json = kind == "json_object" and all(each is None for each in asked)
    return grammar_of(GuidedDecodingParams(*asked, json_object=just_json or None))


@dataclass
class ReplyFormat:
    extras: Extras
    tools: list[grammars.Tool]
    extract: whole_calls.Extract | None  # if calls are not in XML
    barred: list[int]
    stops: list[int]

    def parser(self) -> Parser:
        answer: Parser = Plain()
        if self.extract:
            answer = whole_calls.WholeCalls(self.extract)
        elif self.tools:
            answer = xml_calls.XmlCalls({tool.name: tool.parameters for tool in self.tools})
        if self.extras.thinking is None:
            return answer
        return reasoning.WithReasoning(reasoning.Thinking(self.extras.thinking, self.extras.calls_end_thinking), answer)


class Formats:
    """Parsers that the operator does not name follow from the chat template."""

    def __init__(self, tokenizer: Any, template: str, reasoning_parser: str, tool_parser: str) -> None:
        self.thinks = reasoning.CLOSE in template if reasoning_parser == "auto" else reasoning_parser != "none"
        tags = [tokenizer.get_added_vocab().get(tag) for tag in (xml_calls.OPEN, xml_calls.CLOSE)]
        self.tags: tuple[int, int] | None = (tags[0], tags[1]) if None not in tags else None
        if tool_parser == "auto":
            is_hermes = self.tags and xml_calls.OPEN in template
            tool_parser = XML_PARSERS[0] if "<function=" in template else "hermes" if is_hermes else "none"
        if tool_parser not in (known := ["none", *XML_PARSERS, *ToolParserManager.tool_parsers]):
            raise UnsupportedError(f"--tool-call-parser takes auto, {', '.join(known)}; not {tool_parser}")
        self.tool_parser, self.xml = tool_parser, tool_parser in XML_PARSERS
        self._vllm_parser = (
            None if self.xml or tool_parser == "none" else ToolParserManager.get_tool_parser(tool_parser)(tokenizer)
        )

    def of(self, request: ChatRequest, prompt_ending: str) -> ReplyFormat:
        tools = [grammars.Tool(t.function.name, t.function.parameters or {}, t.function.strict) for t in request.tools]
        choice, several = request.tool_choice, request.parallel_tool_calls
        if isinstance(choice, Tool):
            tools, several = [tool for tool in tools if tool.name == choice.function.name][:1], False
        if (forced := choice not in ("none", "auto")) and not tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        barred = [self.tags[0]] if self.tags and tools and choice == "none" else []
        tools, grammar, extract = [] if choice == "none" else tools, answer_grammar(request), None

        if tools and self.xml and self.tags and (forced or grammar or any(tool.strict for tool in tools)):
            if grammar and not forced and request.guided_grammar:
                raise ValueError("guided_grammar cannot be combined with tools")
            answer = None if forced or not grammar else grammar.removeprefix(grammars.whole(""))
            grammar = grammars.xml_calls(tools, self.tags, several, forced, answer)
        elif forced:
            grammar, extract = grammars.json_calls(tools, several), whole_calls.from_json_list
        elif tools and self._vllm_parser and not grammar:
            extract = self._with_vllms_parser
        elif not self.xml:
            tools = []

        extras, ending = Extras(grammar, salt=request.cache_salt), prompt_ending.rstrip()
        opened = ending.endswith(reasoning.OPEN)
        if self.thinks and (
            opened or not (ending.endswith(reasoning.CLOSE) or grammar or request.continue_final_message)
        ):
            calls = bool(tools) and self.xml and not grammar
            extras = replace(extras, thinking=opened, calls_end_thinking=calls, thinking_budget=request.budget)
        stops = [self.tags[1]] if self.tags and self.xml and tools and not several else []
        return ReplyFormat(extras, tools, extract, barred, stops)

    def _with_vllms_parser(self, text: str) -> tuple[str | None, list[tuple[str, str]]]:
        assert self._vllm_parser
        found = self._vllm_parser.extract_tool_calls(text, SimpleNamespace(tools=None))
        return found.content, [(call.function.name, call.function.arguments) for call in found.tool_calls]
