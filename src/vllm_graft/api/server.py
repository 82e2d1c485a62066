"""vLLM's HTTP server, with our endpoints for text, safe defaults, and an exit when the engine is gone."""

import asyncio
import copy
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.routing import Route
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai import api_server
from vllm.entrypoints.openai.tool_parsers import ToolParserManager
from vllm.logger import init_logger

from vllm_graft.api import listener, protocol, utilities
from vllm_graft.api.chat import chat
from vllm_graft.api.completions import completions
from vllm_graft.api.endpoint import Endpoint
from vllm_graft.api.errors import ApiError
from vllm_graft.api.formats import REASONING_PARSERS
from vllm_graft.api.guard import MOST_HEADER_BYTES, Guard
from vllm_graft.api.service import Service
from vllm_graft.engine.executors import die
from vllm_graft.engine.heap import freeze_imports
from vllm_graft.engine.logs import plain_errors
from vllm_graft.errors import UnsupportedError

logger = init_logger("vllm.graft")

_WATCH_S = 0.2
_TOKENIZER_THREADS = 4  # each has a heap of its own, which keeps the most memory that it ever needed
_ENDPOINTS: dict[str, tuple[Any, Any]] = {
    "/v1/chat/completions": (protocol.ChatRequest, chat),
    "/v1/completions": (protocol.CompletionRequest, completions),
    "/v1/embeddings": (protocol.EmbeddingRequest, utilities.embeddings),
    "/tokenize": (protocol.TokenizeRequest, utilities.tokenize),
    "/detokenize": (protocol.DetokenizeRequest, utilities.detokenize),
}


def add_flags(original: Callable[[Any], Any], parser: Any) -> Any:
    add = original(parser).add_argument
    add("--reasoning-parser", choices=REASONING_PARSERS, default="auto", help="auto follows the chat template.")
    add("--allowed-media-domains", nargs="+", default=[], metavar="HOST", help="Hosts to fetch images from.")
    add("--trust-request-chat-template", action="store_true", help="Run Jinja templates that requests bring.")
    parser.usage = "%(prog)s --model MODEL [flags]; --help lists them"
    parser.set_defaults(tool_call_parser="auto", allowed_origins=[])
    return parser


async def run_server(_original: object, args: Any, **uvicorn_options: Any) -> None:
    with plain_errors():
        try:
            await _run(args, uvicorn_options)
        except Exception:
            await asyncio.sleep(2 * _WATCH_S)  # if the engine's process has ended, `_watch_start` is to report it
            for child in multiprocessing.active_children():
                if not child.daemon:  # the engine's process, for which Python would wait
                    child.kill()
            raise


async def _run(args: Any, uvicorn_options: dict[str, Any]) -> None:
    if args.tokenizer_mode == "mistral" or args.skip_tokenizer_init:
        raise UnsupportedError("the server needs a Transformers tokenizer: no --skip-tokenizer-init or mistral mode")
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    key = os.environ.pop("VLLM_API_KEY", None) or args.api_key
    socket = listener.bind(args.host, args.port)
    freeze_imports()
    os.environ.setdefault("RAYON_NUM_THREADS", str(min(_TOKENIZER_THREADS, len(os.sched_getaffinity(0)))))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains first, then calls this

    AsyncEngineArgs.from_cli_args(args).create_engine_config()  # or two processes would report a mistake in it
    starting = asyncio.create_task(_watch_start())
    async with api_server.build_async_engine_client(args) as engine:
        starting.cancel()
        service = Service(engine, await engine.get_model_config(), await engine.get_tokenizer(None), args)
        config = uvicorn.Config(
            Guard(_app(service, args), key, args.root_path),
            http="h11",  # the parser that limits headers
            h11_max_incomplete_event_size=MOST_HEADER_BYTES,
            ws="none",
            log_level=args.uvicorn_log_level,
            timeout_keep_alive=75,  # longer than clients keep idle connections, so that none is closed in use
            **{name: getattr(args, name) for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs")},
            **uvicorn_options,
        )
        if args.uvicorn_log_level == "info":  # the access log stays
            logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        server = uvicorn.Server(config)
        watch = asyncio.create_task(_watch(engine))
        logger.info("Serving %s on %s port %d", service.names[0], *socket.getsockname()[:2])
        try:
            await server.serve([socket])
        finally:
            watch.cancel()


def _app(service: Service, args: Any) -> Any:
    theirs = copy.copy(args)
    vars(theirs).update(api_key=None, enable_auto_tool_choice=False, chat_template=None, disable_fastapi_docs=True)
    app = api_server.build_app(theirs)
    api_server.init_app_state(service.engine, service.config, app.state, theirs)
    app.router.routes[:0] = [
        Route(path, Endpoint(service, *rest), methods=["POST"]) for path, rest in _ENDPOINTS.items()
    ]
    app.add_exception_handler(HTTPException, lambda _, error: ApiError(error.detail, error.status_code).response)
    return app


async def _watch_start() -> None:
    """An engine's process that cannot start says why. vLLM would notice ten seconds later, with a traceback."""
    children = multiprocessing.active_children()
    while not (codes := [child.exitcode for child in children if not child.is_alive()]):
        await asyncio.sleep(_WATCH_S)
    if codes[0] not in (1, -signal.SIGALRM):
        die(f"the engine's process ended with status {codes[0]}; -9 usually means too little memory")
    os._exit(1)


async def _watch(engine: Any) -> None:
    """A slow step is no sign of death. An exception that escapes the engine is, and so is a process that has ended."""
    children = multiprocessing.active_children()
    while not engine.errored and all(child.is_alive() for child in children):
        await asyncio.sleep(_WATCH_S)
    die("the engine has stopped; the lines above say why")
