"""Runner v2's first step fails with "'function' object is not subscriptable".

Its kernels are written in Triton alone, and the image has none. Goes when vLLM has torch forms of them.
"""

from vllm_graft.patching import Overridable

RUNNER = "v1/worker/gpu/model_runner.py"
INPUTS = "prepare_prefill_inputs prepare_pos_seq_lens combine_sampled_and_draft_tokens"
EDITS = [
    Overridable(RUNNER, "GPUModelRunner.__init__", "Sampler"),
    Overridable(RUNNER, "GPUModelRunner.initialize_kv_cache", "BlockTables"),
    Overridable(RUNNER, "GPUModelRunner.prepare_inputs", INPUTS),
    Overridable(RUNNER, "GPUModelRunner.sample", "apply_grammar_bitmask"),
    Overridable(RUNNER, "GPUModelRunner.postprocess", "post_update"),
    Overridable("v1/worker/gpu/states.py", "RequestState.add_request", "bincount"),
]
