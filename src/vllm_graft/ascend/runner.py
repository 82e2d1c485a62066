"""vLLM's model runner v2 on an NPU.

An attribute that bears the name of one of vLLM's globals stands in for it, in the methods that the patches name.
"""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_ascend.ascend_forward_context import set_ascend_forward_context
from vllm_ascend.attention.attention_mask import AttentionMaskBuilder
from vllm_ascend.attention.attention_v1 import AscendAttentionState
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

from vllm_graft.ascend import logits, steps
from vllm_graft.ascend.block_tables import AscendBlockTables
from vllm_graft.ascend.sampler import AscendSampler, Batch, Rules, score
from vllm_graft.ascend.state import AscendRequestState

logger = init_logger("vllm.graft")

_SCORED_ROWS = 128  # of a prompt at a time: 74 MiB of float32 for each copy of a 152k vocabulary


class _OnNpu:
    torch = SimpleNamespace(cuda=torch.npu)  # type: ignore[attr-defined]


class _Output(_OnNpu, AsyncOutput):
    pass


class _NoGraphs:
    def __init__(self, *_: object) -> None:
        pass

    def get_cudagraph_size(self, *_: object) -> None:
        return None


class AscendRunner(_OnNpu, GPUModelRunner):
    RequestState = AscendRequestState
    BlockTables = AscendBlockTables
    Sampler = AscendSampler
    AsyncOutput = _Output
    CudaGraphManager = _NoGraphs
    prepare_prefill_inputs = staticmethod(steps.prepare_prefill_inputs)
    prepare_pos_seq_lens = staticmethod(steps.prepare_pos_seq_lens)
    combine_sampled_and_draft_tokens = staticmethod(steps.combine_sampled_and_draft_tokens)
    post_update = staticmethod(steps.post_update)
    apply_grammar_bitmask = staticmethod(logits.apply_grammar_bitmask)

    def __init__(self, vllm_config: Any, device: Any) -> None:
        super().__init__(vllm_config, device)
        self._causal_mask = AttentionMaskBuilder(device).get_splitfuse_attn_mask()
        logger.info("Model runner v2 serves, in eager mode and with torch forms of its kernels")

    def eplb_warmup(self) -> None:
        """The worker calls it for any model, and those with experts are refused."""

    def set_forward_context(
        self, attn_metadata: Any, vllm_config: Any, num_tokens: int, **_: object
    ) -> AbstractContextManager[None]:
        return set_ascend_forward_context(
            attn_metadata,
            vllm_config,
            num_tokens=num_tokens,
            in_profile_run=attn_metadata is None,
            model_instance=self.model,
        )

    def build_attn_metadata(
        self,
        num_reqs: int,
        num_tokens: int,
        query_start_loc_gpu: Tensor,
        query_start_loc_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_np: Any,
        block_tables: list[Tensor],
        slot_mappings: Tensor,
        **_: object,
    ) -> dict[str, Any]:
        """Also puts the true lengths in place of the placeholders in `seq_lens_np`, which the input batch keeps."""
        computed = self.req_states.computed(self.input_buffers.idx_mapping.np[:num_reqs])
        queries = query_start_loc_cpu.diff().numpy()
        seq_lens_np[:] = computed + queries
        if not computed.any():
            state = AscendAttentionState.PrefillNoCache
        else:
            state = AscendAttentionState.DecodeOnly if num_tokens == num_reqs else AscendAttentionState.ChunkedPrefill

        metadata: dict[str, Any] = {}
        groups = self.kv_cache_config.kv_cache_groups
        for group, builder, table, slots in zip(groups, self.attn_metadata_builders, block_tables, slot_mappings):
            common = AscendCommonAttentionMetadata(
                num_reqs=num_reqs,
                num_actual_tokens=num_tokens,
                num_input_tokens=num_tokens,
                query_start_loc=query_start_loc_gpu,
                query_start_loc_cpu=query_start_loc_cpu,
                max_query_len=int(queries.max()),
                actual_seq_lengths_q=query_start_loc_cpu[1:].tolist(),
                decode_token_per_req=1,
                seq_lens=seq_lens[:num_reqs],
                seq_lens_cpu=torch.from_numpy(seq_lens_np),
                num_computed_tokens_cpu=torch.from_numpy(computed),
                block_table_tensor=table,
                slot_mapping=slots,
                attn_mask=self._causal_mask,
                attn_state=state,
            )
            metadata |= dict.fromkeys(group.layer_names, builder.build(0, common))
        return metadata

    def sample(self, hidden_states: Tensor, input_batch: Any, metadata: Any, grammar_output: Any) -> Any:
        rules = [self.req_states.rules[req_id] for req_id in input_batch.req_ids]
        batch = Batch(metadata, rules, input_batch.seq_lens_np.tolist())
        return super().sample(hidden_states, input_batch, batch, grammar_output)

    def postprocess(self, input_batch: Any, *results: Tensor) -> None:
        super().postprocess(input_batch, *results)
        self.req_states.advance(input_batch.idx_mapping_np, input_batch.num_scheduled_tokens)

    def compute_prompt_logprobs(self, hidden_states: Tensor, input_batch: Any) -> dict[str, LogprobsTensors]:
        """vLLM's gives no alternatives, scores a token beyond the prompt, and loses all to a one-token last chunk."""
        states, finished = self.req_states, {}
        for row, (req_id, slot) in enumerate(zip(input_batch.req_ids, input_batch.idx_mapping_np.tolist())):
            rules, length = states.rules[req_id], int(input_batch.seq_lens_np[row])
            if rules.prompt_logprobs is None or max(length, states.prefill_len.np[slot]) > rules.prompt_len:
                continue  # not wanted, or sent with the first token of the output
            start, stop = input_batch.query_start_loc_np[row : row + 2].tolist()
            targets = states.prefill_token_ids.gpu[slot, length - (stop - start) + 1 : rules.prompt_len]
            parts = states.extra_data[req_id].in_progress_prompt_logprobs
            parts += self._score(hidden_states[start:stop][: len(targets)], targets.long(), rules.prompt_logprobs)
            if length == rules.prompt_len and parts:
                finished[req_id] = LogprobsTensors(*map(torch.cat, zip(*parts)))
                parts.clear()
        return finished

    def _score(self, hidden_states: Tensor, targets: Tensor, count: int) -> list[LogprobsTensors]:
        """`targets` may go on beyond `hidden_states`."""
        pieces = [hidden_states[start : start + _SCORED_ROWS] for start in range(0, len(hidden_states), _SCORED_ROWS)]
        return [
            score(self.model.compute_logits(piece), tokens[: len(piece)], count)
            for piece, tokens in zip(pieces, targets.split(_SCORED_ROWS))
        ]

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """Takes as much memory as sampling can, before the cache gets what is left."""
        count = len(hidden_states)
        params = SamplingParams(top_p=0.5, min_p=0.1, presence_penalty=1, logit_bias={0: 1}, logprobs=1)
        rules = [Rules(params, 0, self.vocab_size, self.device) for _ in range(count)]
        slots = torch.zeros(count, dtype=torch.int64, device=self.device)
        ones = torch.ones(count, device=self.device)
        metadata = SimpleNamespace(
            idx_mapping=slots,
            prompt_bin_mask=self.req_states.prompt_bin_mask,
            output_bin_counts=self.req_states.output_bin_counts,
            **dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], ones),
        )
        self.sampler(self.model.compute_logits(hidden_states), Batch(metadata, rules, [0] * count))
        self._score(hidden_states[:1].repeat(_SCORED_ROWS, 1), slots[:1].repeat(_SCORED_ROWS), 1)
