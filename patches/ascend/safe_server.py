"""The server listens on every interface, logs its key, asks for it only under /v1, and answers any web page.

Its defaults assume a trusted network. It also hangs on a SIGTERM during a request, as it stops the engine first. Goes
when neither is so.
"""

from vllm_graft.patching import Around

SERVER, OURS = "entrypoints/openai/api_server.py", "vllm_graft.ascend.server"
EDITS = [
    Around("entrypoints/openai/cli_args.py", "make_arg_parser", f"{OURS}:safe_flags"),
    Around("entrypoints/utils.py", "log_non_default_args", f"{OURS}:log_flags"),
    Around("entrypoints/launcher.py", "serve_http", f"{OURS}:serve_http"),
    Around(SERVER, "create_server_socket", f"{OURS}:bind"),
    Around(SERVER, "build_app", f"{OURS}:guarded_app"),
    Around(SERVER, "run_server", f"{OURS}:run_server"),
]
