"""The server ignores `--host`, logs its key and every prompt, and refuses much of what today's clients send.

Its endpoints predate reasoning, XML tool calls and cached tokens, and its defaults assume a trusted network. Ours take
their place in its app. Goes with this version of vLLM.
"""

from vllm_graft.patching import Around, Before

EDITS = [
    Around("entrypoints/openai/api_server.py", "run_server", "vllm_graft.api.server:run_server"),
    Around("entrypoints/openai/cli_args.py", "make_arg_parser", "vllm_graft.api.server:add_flags"),
    Before("sampling_params.py", "SamplingParams", "def from_optional", "graft: Optional[Any] = None"),
]
