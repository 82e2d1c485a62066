"""vLLM's `LLMEngine` with our middle. `LLM` and both servers drive it as they would the original."""

import asyncio
import contextlib
import copy
import gc
import itertools
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vllm.config import DecodingConfig
from vllm.engine.async_llm_engine import _AsyncLLMEngine
from vllm.engine.llm_engine import LLMEngine
from vllm.inputs.preprocess import InputPreprocessor
from vllm.logger import init_logger
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext

from vllm_graft import devices
from vllm_graft.engine.admission import Admission
from vllm_graft.engine.config import takes_own_engine
from vllm_graft.engine.drafter import Drafter
from vllm_graft.engine.executors import first_rank, watch_ranks
from vllm_graft.engine.graphs import Output
from vllm_graft.engine.guide import Vocabulary, extras_of, grammar_of
from vllm_graft.engine.prefix_cache import PrefixCache
from vllm_graft.engine.request import Choice, FailedOutput, Request
from vllm_graft.engine.sampler import Drawing, Sampled
from vllm_graft.engine.scheduler import Scheduler, Step
from vllm_graft.engine.sequence import Sequence
from vllm_graft.engine.stats import Tally
from vllm_graft.models.hf_compat import generation_config

logger = init_logger("vllm.graft")

_CONFIGS = ["model", "cache", "parallel", "scheduler", "device", "load", "lora", "speculative", "prompt_adapter"]
_LOG_INTERVAL_S = 5


class _Flight(NamedTuple):
    """A step that has been launched. Text is why that failed."""

    step: Step
    choices: list[Choice]
    output: Output | str


def new_engine(cls: type, **arguments: Any) -> object:
    """`LLMEngine.__new__`"""
    ours = {LLMEngine: Engine, _AsyncLLMEngine: AsyncEngine}
    if cls in ours and takes_own_engine(arguments["model_config"]):
        cls = ours[cls]
    return object.__new__(cls)


class Engine(LLMEngine):
    def __init__(self, executor_class: type, log_stats: bool, stat_loggers: Any = None, **arguments: Any) -> None:
        if serves := arguments.get("usage_context") == UsageContext.OPENAI_API_SERVER:
            gc.freeze()  # or each full collection walks all that was imported, for a tenth of a second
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
        self._worker = worker = first_rank(self.model_executor)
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
        self._requests: dict[str, Request] = {}
        self._choices: dict[Sequence, Choice] = {}
        self._runs_ahead = worker.graphs and self.parallel_config.world_size == 1
        self._flight: _Flight | None = None
        self._arrivals = itertools.count()
        self._tally, self.log_stats = Tally(self.scheduler), log_stats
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
        if request_id in self._requests:
            raise ValueError(f"request {request_id} is already running")
        if isinstance(params, SamplingParams):
            params = self._completed(params)
        sequences = self._admission.sequences(processed_inputs, params, (priority, next(self._arrivals)))
        request = Request(request_id, processed_inputs.get("prompt"), sequences, params, self._vocabulary, arrival_time)
        self._requests[request_id] = request
        for choice, sequence in zip(request.choices, sequences):
            if self._draft_cost:
                sequence.drafter = Drafter(sequence.tokens, sequence.most_length, self._has_head, self._draft_cost)
            self._choices[sequence] = choice
            self.scheduler.add(sequence)

    def _completed(self, given: SamplingParams) -> SamplingParams:
        params = copy.copy(given)  # `clone` runs the constructor again, which loses `n` if there is a `best_of`
        params._all_stop_token_ids = set(params.stop_token_ids)
        params.update_from_generation_config(self.generation_config_fields, self._text and self._text.eos_token_id)
        if params.guided_decoding:
            params.graft = replace(extras_of(params), grammar=grammar_of(params.guided_decoding))
        return params

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if request := self._requests.pop(name, None):
                for choice in request.choices:
                    self._retire(choice)
        self._rest_if_idle()

    def step(self) -> list[RequestOutput]:
        """With graphs, the next decode is under way before this one's tokens are read, or at least sent."""
        flight, self._flight = self._flight or self._launch(), None
        advanced, failed = self._land(flight) if flight else ([], [])
        if self._runs_ahead and not self._flight and self.scheduler.only_decodes:
            self._flight = self._launch()
        self._rest_if_idle()
        self.do_log_stats()
        return [*failed, *filter(None, (request.report() for request in advanced))]

    def _launch(self) -> _Flight | None:
        if not (step := self._schedule()):
            return None
        choices = [self._choices[sequence] for sequence in step.sequences]
        return _Flight(step, choices, self.model_executor.execute_model(step.plan))

    def _land(self, flight: _Flight) -> tuple[list[Request], list[RequestOutput]]:
        """Returns the requests that have news, and the outputs of those that failed."""
        (step, choices, output), guarded, runner = flight, self._worker.guarded, self._worker.runner
        if isinstance(output, str):
            return self._conclude(choices, {}, self._give_up(step, output))
        rules, sample = [choice.sampling for choice in choices], runner.forms.ops.sample
        if isinstance(drawing := guarded(lambda: Drawing(output, step.plan.work, rules, sample)), str):
            return self._conclude(choices, {}, self._give_up(step, drawing))

        may_go_on = self._runs_ahead and output.replayed and not drawing.needs_logits_again
        if sequels := self.scheduler.sequels(step) if may_go_on else []:
            following = guarded(lambda: runner.run_after(sequels, drawing.outcome()))
            self.scheduler.settle(sequels[0], moved=not isinstance(following, str))
        if isinstance(results := guarded(drawing.results), str):
            self.scheduler.abandon(step, sequels)
            return self._conclude(choices, {}, self._give_up(step, results))
        advanced, causes = self._take_all(choices, results)
        self.scheduler.succeeded(step)
        if sequels:
            self._flight = _Flight(self.scheduler.go_on(step, sequels), choices, following)
        return self._conclude(choices, advanced, causes)

    def _schedule(self) -> Step | None:
        step, now = self.scheduler.schedule(), time.time()
        for metrics in (self._choices[sequence].request.metrics for sequence in step.sequences) if step else ():
            if metrics.first_scheduled_time is None:
                metrics.first_scheduled_time, metrics.time_in_queue = now, now - metrics.arrival_time
        return step

    def _give_up(self, step: Step, cause: str) -> dict[Request, str]:
        """On those requests that are not to be tried again."""
        causes = {self._choices[sequence].request: cause for sequence in self.scheduler.failed(step)}
        outcome = f"giving up on {next(iter(causes)).request_id}" if causes else "retrying its requests"
        logger.warning("A step failed (%s): %s", cause, outcome)
        return causes

    def _take_all(
        self, choices: list[Choice], results: list[Iterator[Sampled]]
    ) -> tuple[dict[Request, None], dict[Request, str]]:
        advanced: dict[Request, None] = {}
        causes, now = {}, time.time()
        for choice, tokens in zip(choices, results):
            before = len(choice.pieces)
            try:
                self._take(choice, tokens, now)
            except Exception as error:
                logger.exception("The output of request %s failed", choice.request.request_id)
                causes[choice.request] = type(error).__name__
            if len(choice.pieces) > before:
                advanced[choice.request] = None
        return advanced, causes

    def _conclude(
        self, choices: list[Choice], advanced: Iterable[Request], causes: dict[Request, str]
    ) -> tuple[list[Request], list[RequestOutput]]:
        failed = [FailedOutput(request.request_id, cause) for request, cause in causes.items() if self._wanted(request)]
        self.abort_request([output.request_id for output in failed])
        for choice in choices:
            if choice.finish_reason or not self._wanted(choice.request):
                self._retire(choice)
        healthy = list(filter(self._wanted, advanced))
        for request in healthy:
            if request.finished:
                self._tally.finish(self._requests.pop(request.request_id), time.time())
        return healthy, list(failed)

    def _wanted(self, request: Request) -> bool:
        return self._requests.get(request.request_id) is request

    @devices.inferring
    def _take(self, choice: Choice, tokens: Iterator[Sampled], now: float) -> None:
        for sampled in tokens:
            choice.request.take(choice, sampled)
            if sampled.token is not None:
                self._tally.token(choice, now)
            if choice.finish_reason:
                return

    def _retire(self, choice: Choice) -> None:
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
            choice.sampling.release()
        if self._flight and all(each.sampling.released for each in self._flight.choices):  # nobody waits for it
            (step, _, output), self._flight = self._flight, None
            self.scheduler.failed(step) if isinstance(output, str) else self.scheduler.succeeded(step)

    def _rest_if_idle(self) -> None:
        if not self._requests:  # waiting for the next plan, the other ranks would time out
            self.model_executor.stop_remote_worker_execution_loop()

    def do_log_stats(self, *_: object) -> None:
        stats = self._tally.drain()
        if prometheus := self.stat_loggers.get("prometheus"):
            self._tally.log_drafts(prometheus)
        for stat_logger in self.stat_loggers.values():
            stat_logger.log(stats)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)

    def has_unfinished_requests(self, *_: int) -> bool:
        return bool(self._requests)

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
        self._rest_if_idle()
