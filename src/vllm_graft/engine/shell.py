"""vLLM's `LLMEngine` with our middle. `LLM` and both servers drive it as they would the original."""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.config import DecodingConfig
from vllm.engine.async_llm_engine import _AsyncLLMEngine
from vllm.engine.llm_engine import LLMEngine
from vllm.inputs.preprocess import InputPreprocessor
from vllm.logger import init_logger
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext

from vllm_graft.engine.admission import Admission
from vllm_graft.engine.config import takes_own_engine
from vllm_graft.engine.drafter import Drafter
from vllm_graft.engine.executors import first_rank, watch_ranks
from vllm_graft.engine.guide import Vocabulary, extras_of, grammar_of
from vllm_graft.engine.heap import freeze_imports
from vllm_graft.engine.prefix_cache import PrefixCache
from vllm_graft.engine.request import Request
from vllm_graft.engine.scheduler import Scheduler
from vllm_graft.engine.stepper import Stepper
from vllm_graft.models.hf_compat import generation_config

logger = init_logger("vllm.graft")

_CONFIGS = ["model", "cache", "parallel", "scheduler", "device", "load", "lora", "speculative", "prompt_adapter"]
_LOG_INTERVAL_S = 5


def new_engine(cls: type, **arguments: Any) -> object:
    """`LLMEngine.__new__`"""
    ours = {LLMEngine: Engine, _AsyncLLMEngine: AsyncEngine}
    if cls in ours and takes_own_engine(arguments["model_config"]):
        cls = ours[cls]
    return object.__new__(cls)


class Engine(LLMEngine):
    def __init__(self, executor_class: type, log_stats: bool, stat_loggers: Any = None, **arguments: Any) -> None:
        if serves := arguments.get("usage_context") == UsageContext.OPENAI_API_SERVER:
            freeze_imports()
        configs = {f"{name}_config": arguments[f"{name}_config"] for name in [*_CONFIGS, "observability"]}
        for name, config in configs.items():
            setattr(self, name, config)
        self.decoding_config = arguments["decoding_config"] or DecodingConfig()
        self.tokenizer = None if self.model_config.skip_tokenizer_init else self._init_tokenizer()
        self.generation_config_fields = generation_config(self.model_config)
        self.input_preprocessor = InputPreprocessor(self.model_config, self.tokenizer)
        self.input_processor = lambda inputs: inputs
        self.tracer = self.process_request_outputs_callback = None
        self._text = self.tokenizer and self.get_tokenizer()
        self._vocabulary = Vocabulary(self._text, self.model_config.get_vocab_size())

        if serves:
            with contextlib.suppress(ValueError):  # a tokenizer that llguidance cannot use matters only to grammars
                self._vocabulary.compile('start: "x"')  # so that the first real one does not wait

        self.model_executor = executor_class(**configs)
        watch_ranks(self.model_executor)
        self._initialize_kv_caches()
        worker = first_rank(self.model_executor)
        self._admission = Admission(self.model_config, self._text, worker.runner.model.vision is not None)
        capacity = worker.capacity
        tokens = [count * capacity.block_size for count in (capacity.blocks, capacity.host_blocks)]
        states = f"; {capacity.states} and {capacity.host_states} recurrent states" if capacity.states else ""
        logger.info("Cache: %d tokens on the device and %d on the host%s", *tokens, states)

        cache = PrefixCache(capacity, self.cache_config.enable_prefix_caching)
        limits = self.scheduler_config
        self.scheduler = Scheduler(cache, limits.max_num_seqs, limits.max_num_batched_tokens, limits.most_drafts)
        self._has_head, self._draft_cost = bool(worker.runner.model.carried), worker.runner.forms.device.draft_cost
        sources = "the context and from the model's draft head" if self._has_head else "the context"
        logger.info("Drafts: %s", f"up to {limits.most_drafts} a step, from {sources}" if limits.most_drafts else "off")
        self.stepper = Stepper(self.scheduler, self.model_executor, worker)
        self._arrivals, self.log_stats = itertools.count(), log_stats
        self.stat_loggers = (stat_loggers or self._stat_loggers()) if log_stats else {}

    def _stat_loggers(self) -> dict[str, Any]:
        from vllm.engine import metrics  # only now does prometheus_client know whether it spans processes

        labels = {"model_name": self.model_config.served_model_name}
        prometheus = metrics.PrometheusStatLogger(_LOG_INTERVAL_S, labels, self.model_config.max_model_len)
        prometheus.info("cache_config", self.cache_config)
        return {"logging": metrics.LoggingStatLogger(_LOG_INTERVAL_S), "prometheus": prometheus}

    def _add_processed_request(
        self, request_id: str, processed_inputs: Any, params: Any, arrival_time: float, priority: int = 0, **_: Any
    ) -> None:
        if request_id in self.stepper.requests:
            raise ValueError(f"request {request_id} is already running")
        if isinstance(params, SamplingParams):
            params = self._completed(params)
        sequences = self._admission.sequences(processed_inputs, params, (priority, next(self._arrivals)))
        if cost := self._draft_cost:
            for sequence in sequences:
                sequence.drafter = Drafter(sequence.tokens, sequence.most_length, self._has_head, cost)
        prompt = processed_inputs.get("prompt")
        self.stepper.add(Request(request_id, prompt, sequences, params, self._vocabulary, arrival_time))

    def _completed(self, given: SamplingParams) -> SamplingParams:
        params = copy.copy(given)  # `clone` runs the constructor again, which loses `n` if there is a `best_of`
        params._all_stop_token_ids = set(params.stop_token_ids)
        params.update_from_generation_config(self.generation_config_fields, self._text and self._text.eos_token_id)
        if params.guided_decoding:
            params.graft = replace(extras_of(params), grammar=grammar_of(params.guided_decoding))
        return params

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        self.stepper.abort([request_id] if isinstance(request_id, str) else request_id)

    def step(self) -> list[RequestOutput]:
        outputs = self.stepper.step()
        self.do_log_stats()
        return outputs

    def do_log_stats(self, *_: object) -> None:
        stats = self.stepper.tally.drain()
        if prometheus := self.stat_loggers.get("prometheus"):
            self.stepper.tally.log_drafts(prometheus)
        for stat_logger in self.stat_loggers.values():
            stat_logger.log(stats)

    def get_num_unfinished_requests(self) -> int:
        return len(self.stepper.requests)

    def has_unfinished_requests(self, *_: int) -> bool:
        return bool(self.stepper.requests)

    has_unfinished_requests_for_virtual_engine = has_unfinished_requests


class AsyncEngine(Engine, _AsyncLLMEngine):
    """Steps on one thread of its own. vLLM's loop adds and aborts requests only between steps."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._thread = ThreadPoolExecutor(1, "engine")

    async def add_request_async(self, **request: Any) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, partial(self.add_request, **request))
        except ValueError:
            raise
        except Exception as error:  # vLLM's loop survives only a ValueError
            logger.exception("A request could not be added")
            raise ValueError(f"the request could not be added ({type(error).__name__})") from error

    async def step_async(self, virtual_engine: int) -> list[RequestOutput]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self.step)

    async def stop_remote_worker_execution_loop_async(self) -> None:
        self.stepper.rest_if_idle()
