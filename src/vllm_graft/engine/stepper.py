"""Takes the requests through steps: launches one, reads its tokens, and gives up on those that keep failing."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.outputs import RequestOutput

from vllm_graft import devices
from vllm_graft.engine.graphs import Output
from vllm_graft.engine.request import Choice, FailedOutput, Request
from vllm_graft.engine.sampler import Drawing, Sampled
from vllm_graft.engine.scheduler import Scheduler, Step
from vllm_graft.engine.sequence import Sequence
from vllm_graft.engine.stats import Tally
from vllm_graft.engine.worker import Worker

logger = init_logger("vllm.graft")


class _Flight(NamedTuple):
    """A step that has been launched. Text is why that failed."""

    step: Step
    choices: list[Choice]
    output: Output | str


class _News(NamedTuple):
    advanced: list[Request]
    failed: dict[Request, str]  # with the cause


class Stepper:
    def __init__(self, scheduler: Scheduler, executor: Any, worker: Worker) -> None:
        """`worker` is the executor's first rank."""
        self.scheduler, self.tally = scheduler, Tally(scheduler)
        self.requests: dict[str, Request] = {}
        self.runs_ahead = worker.graphs and worker.ranks.count == 1
        self._executor, self._worker = executor, worker
        self._choices: dict[Sequence, Choice] = {}
        self._flight: _Flight | None = None

    def add(self, request: Request) -> None:
        self.requests[request.request_id] = request
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if request := self.requests.pop(request_id, None):
                for choice in request.choices:
                    self._retire(choice)
        self.rest_if_idle()

    def step(self) -> list[RequestOutput]:
        """With graphs, the next decode is under way before this one's tokens are read, or at least sent."""
        flight, self._flight = self._flight or self._launch(), None
        advanced, failed = self._conclude(flight.choices, self._land(flight)) if flight else ([], [])
        if self.runs_ahead and not self._flight and self.scheduler.only_decodes:
            self._flight = self._launch()
        self.rest_if_idle()
        return [*failed, *filter(None, (request.report() for request in advanced))]

    def rest_if_idle(self) -> None:
        if not self.requests:  # waiting for the next plan, the other ranks would time out
            self._executor.stop_remote_worker_execution_loop()

    def _launch(self) -> _Flight | None:
        if not (step := self.scheduler.schedule()):
            return None
        choices, now = [self._choices[sequence] for sequence in step.sequences], time.time()
        for metrics in (choice.request.metrics for choice in choices):
            if metrics.first_scheduled_time is None:
                metrics.first_scheduled_time, metrics.time_in_queue = now, now - metrics.arrival_time
        return _Flight(step, choices, self._executor.execute_model(step.plan))

    def _land(self, flight: _Flight) -> _News:
        (step, choices, output), guarded, runner = flight, self._worker.guarded, self._worker.runner
        if isinstance(output, str):
            return self._fail(step, output)
        rules, sample = [choice.sampling for choice in choices], runner.forms.ops.sample
        if isinstance(drawing := guarded(lambda: Drawing(output, step.plan.work, rules, sample)), str):
            return self._fail(step, drawing)

        may_go_on = self.runs_ahead and output.replayed and not drawing.needs_logits_again
        if sequels := self.scheduler.sequels(step) if may_go_on else []:
            following = guarded(lambda: runner.run_after(sequels, drawing.outcome()))
            self.scheduler.settle(sequels[0], moved=not isinstance(following, str))
        if isinstance(results := guarded(drawing.results), str):
            self.scheduler.abandon(step, sequels)
            return self._fail(step, results)
        news = self._take_all(choices, results)
        self.scheduler.succeeded(step)
        if sequels:
            self._flight = _Flight(self.scheduler.go_on(step, sequels), choices, following)
        return news

    def _fail(self, step: Step, cause: str) -> _News:
        """Names only those requests that are not to be tried again."""
        failed = {self._choices[sequence].request: cause for sequence in self.scheduler.failed(step)}
        outcome = f"giving up on {next(iter(failed)).request_id}" if failed else "retrying its requests"
        logger.warning("A step failed (%s): %s", cause, outcome)
        return _News([], failed)

    def _take_all(self, choices: list[Choice], results: list[Iterator[Sampled]]) -> _News:
        advanced, failed, now = [], {}, time.time()
        for choice, tokens in zip(choices, results):
            before = len(choice.pieces)
            try:
                self._take(choice, tokens, now)
            except Exception as error:
                logger.exception("The output of request %s failed", choice.request.request_id)
                failed[choice.request] = type(error).__name__
            if len(choice.pieces) > before:
                advanced.append(choice.request)
        return _News(list(dict.fromkeys(advanced)), failed)

    @devices.inferring
    def _take(self, choice: Choice, tokens: Iterator[Sampled], now: float) -> None:
        for sampled in tokens:
            choice.request.take(choice, sampled)
            if sampled.token is not None:
                self.tally.token(choice, now)
            if choice.finish_reason:
                return

    def _conclude(self, choices: list[Choice], news: _News) -> tuple[list[Request], list[FailedOutput]]:
        """Retires what has ended. Leaves out of the news those requests that were aborted meanwhile."""
        failed = [FailedOutput(each.request_id, cause) for each, cause in news.failed.items() if self._wanted(each)]
        self.abort(output.request_id for output in failed)
        for choice in choices:
            if choice.finish_reason or not self._wanted(choice.request):
                self._retire(choice)
        advanced = list(filter(self._wanted, news.advanced))
        for request in advanced:
            if request.finished:
                self.tally.finish(self.requests.pop(request.request_id), time.time())
        return advanced, failed

    def _wanted(self, request: Request) -> bool:
        return self.requests.get(request.request_id) is request

    def _retire(self, choice: Choice) -> None:
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
            choice.sampling.release()
        if self._flight and all(each.sampling.released for each in self._flight.choices):  # nobody waits for it
            (step, _, output), self._flight = self._flight, None
            if isinstance(output, str):
                self.scheduler.failed(step)
            else:
                self.scheduler.succeeded(step)
