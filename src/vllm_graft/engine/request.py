"""A request's choices: when each stops, and what the caller is told."""

import time
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.sequence import RequestMetrics

from vllm_graft.engine.guide import Guide, Vocabulary, extras_of
from vllm_graft.engine.rules import Sampling, wanted_choices
from vllm_graft.engine.sampler import Logprobs, Sampled
from vllm_graft.engine.sequence import Sequence
from vllm_graft.engine.text import Decoder, StoppedText


class FailedOutput(RequestOutput, RuntimeError):
    """vLLM's servers raise an output that is an exception, for its request alone; `LLM` returns it like any other."""

    def __init__(self, request_id: str, cause: str) -> None:
        choice = CompletionOutput(0, "", (), None, None, finish_reason="error", stop_reason=cause)
        RequestOutput.__init__(self, request_id, None, [], None, [choice], finished=True)
        self.args = (request_id, cause)
        self.num_cached_tokens = 0

    def __str__(self) -> str:
        return f"the model could not compute this request: {self.args[1]}"


class Choice:
    def __init__(self, request: "Request", index: int, sequence: Sequence) -> None:
        params = request.params
        self.request, self.index, self.sequence = request, index, sequence
        self.guide = Guide(extras_of(params), request.vocabulary, request.matcher, params.all_stop_token_ids)
        self.sampling = Sampling(params, sequence, index, self.guide)
        self.decoder = request.decoder(sequence.tokens)
        self.text = StoppedText(params.stop, params.include_stop_str_in_output)
        self.pieces: list[str] = []  # of text, one for each token
        self.logprobs: list[Logprobs] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.reported = 0

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        params, tokens = self.request.params, self.sequence.tokens
        tokens.append(token)
        if logprobs is not None:
            self.logprobs.append(_with_text(logprobs, self.decoder))
            self.cumulative_logprob += logprobs[token].logprob

        text = self.decoder.push(token) if self.decoder else ""
        thought = self.guide.advance(token, text)
        may_stop = len(tokens) - self.sequence.prompt_length >= params.min_tokens
        is_end = token == self.request.end_token and not params.ignore_eos
        if may_stop and (is_end or token in params.stop_token_ids):
            self.finish_reason, self.stop_reason = "stop", None if is_end else token
            text = self.text.flush() + (text if params.include_stop_str_in_output else "")
        else:
            answer, self.stop_reason = self.text.push(text[thought:], may_stop)
            text = text[:thought] + answer
            if self.stop_reason is not None:
                self.finish_reason = "stop"
            elif len(tokens) >= self.sequence.most_length:
                self.finish_reason, text = "length", text + self.text.flush()
        self.pieces.append(text)

    def report(self, index: int, only_news: bool) -> CompletionOutput:
        start, self.reported = self.reported if only_news else 0, len(self.pieces)
        with_logprobs = self.request.params.logprobs is not None
        output = CompletionOutput(
            index,
            "".join(self.pieces[start:]),
            tuple(self.sequence.tokens[self.sequence.prompt_length + start :]),
            self.cumulative_logprob if with_logprobs else None,
            self.logprobs[start:] if with_logprobs else None,
            self.finish_reason,
            self.stop_reason,
        )
        output.num_reasoning_tokens = self.guide.thinking_tokens
        return output


class Request:
    """With `n` above 1 it has n sequences, which share only what the prefix cache gives them."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        sequences: list[Sequence],
        params: Any,
        vocabulary: Vocabulary,
        arrival_time: float,
    ) -> None:
        self.request_id, self.prompt, self.params = request_id, prompt, params
        self.vocabulary, self.tokenizer, grammar = vocabulary, vocabulary.tokenizer, extras_of(params).grammar
        self.matcher = vocabulary.compile(grammar) if grammar else None
        self.prompt_tokens = list(sequences[0].tokens)
        self.end_token = self.tokenizer and self.tokenizer.eos_token_id
        self.choices = [Choice(self, index, sequence) for index, sequence in enumerate(sequences)]
        self.metrics = RequestMetrics(arrival_time, arrival_time, None, None, None)
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs, sequences[0].scored = [None], 0
            self._prompt_decoder = self.decoder(self.prompt_tokens[:1])

    def decoder(self, preceding: list[int]) -> Decoder | None:
        return Decoder(self.tokenizer, self.params, preceding) if self.tokenizer and self.params.detokenize else None

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def take(self, choice: Choice, sampled: Sampled) -> None:
        for logprobs in sampled.prompt_logprobs:
            assert self.prompt_logprobs is not None
            self.prompt_logprobs.append(_with_text(logprobs, self._prompt_decoder))
            if self._prompt_decoder:
                self._prompt_decoder.push(self.prompt_tokens[len(self.prompt_logprobs) - 1])
        if sampled.token is not None:
            choice.append(sampled.token, sampled.logprobs)

    def report(self) -> RequestOutput | None:
        """What is new, or everything, as the request asked. None if there is nothing to say yet."""
        kind, finished, choices = self.params.output_kind, self.finished, self.choices
        if not choices[0].pieces or (kind == RequestOutputKind.FINAL_ONLY and not finished):
            return None  # the first choice brings the prompt's logprobs and cache hit
        only_news = kind == RequestOutputKind.DELTA
        if only_news:
            choices = [choice for choice in choices if choice.reported < len(choice.pieces)]
        with_prompt = not only_news or any(not choice.reported for choice in choices)
        if (wanted := wanted_choices(self.params)) < len(self.choices):
            best = sorted(choices, key=lambda choice: -choice.cumulative_logprob)[:wanted]
            outputs = [choice.report(index, only_news) for index, choice in enumerate(best)]
        else:
            outputs = [choice.report(choice.index, only_news) for choice in choices]

        self.metrics.finished_time = time.time() if finished else None
        prompt = (self.prompt, self.prompt_tokens, self.prompt_logprobs) if with_prompt else (None, None, None)
        output = RequestOutput(self.request_id, *prompt, outputs, finished, self.metrics)
        output.num_cached_tokens = self.choices[0].sequence.cached
        return output


def _with_text(logprobs: Logprobs, decoder: Decoder | None) -> Logprobs:
    for token, entry in logprobs.items() if decoder else ():
        entry.decoded_token = decoder and decoder.peek(token)
    return logprobs
