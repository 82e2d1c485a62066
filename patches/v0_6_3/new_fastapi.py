"""The server starts with two warnings from FastAPI 0.173.

It turns the docs pages off with deprecated arguments. Without a schema, every FastAPI leaves them out anyway. Goes when
vLLM drops those arguments.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace(
        "entrypoints/openai/api_server.py",
        "build_app",
        "if args.disable_fastapi_docs",
        'app = FastAPI(lifespan=lifespan, openapi_url=None if args.disable_fastapi_docs else "/openapi.json")',
    ),
]
