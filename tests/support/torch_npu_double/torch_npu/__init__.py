"""Stands in for torch-npu 2.8.0 on a CPU. Like the real one, it is loaded by `import torch`."""

import torch

from torch_npu import _C, _image, npu  # noqa: F401
from torch_npu._ops import (  # noqa: F401
    _npu_matmul_add_fp32,
    _npu_paged_attention,
    _npu_reshape_and_cache,
    _npu_rotary_embedding,
    npu_add_rms_norm,
    npu_apply_rotary_pos_emb,
    npu_format_cast,
    npu_fused_infer_attention_score,
    npu_rms_norm,
    npu_swiglu,
)

torch.npu = npu
_image.install()


def _autoload():
    pass
