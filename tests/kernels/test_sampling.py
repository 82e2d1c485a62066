import pytest
import torch
from transformers.generation import logits_process as hf

from vllm_graft.kernels.sampling import Draw, sample

pytestmark = pytest.mark.floor
LOGITS = torch.tensor([[1.0, 2.5, -1.0, 0.3, 2.0, 1.7, -3.0, 0.9]])
DRAWS = [
    Draw(1.0),
    Draw(0.5),
    Draw(2.0, top_k=3),
    Draw(1.0, top_p=0.7),
    Draw(1.5, 5, 0.8),
    Draw(1.0, 99, min_p=0.3),
    Draw(),
]


def shares_by_transformers(draw):
    if not draw.temperature:
        return (LOGITS.max() == LOGITS).float()[0]
    warpers = [hf.TemperatureLogitsWarper(draw.temperature), hf.TopKLogitsWarper(draw.top_k or 99)]
    warpers += [hf.TopPLogitsWarper(draw.top_p), hf.MinPLogitsWarper(draw.min_p)]
    return hf.LogitsProcessorList(warpers)(None, LOGITS.clone()).softmax(-1)[0]


@pytest.mark.parametrize("mixed", [DRAWS, DRAWS[:3], DRAWS[4:5]])
def test_a_mixed_batch_draws_from_transformers_distributions(mixed):
    torch.manual_seed(0)
    tokens = sample(LOGITS.repeat(8000 * len(mixed), 1), mixed * 8000).view(8000, -1)
    for draw, column in zip(mixed, tokens.T):
        found, expected = column.bincount(minlength=8) / 8000, shares_by_transformers(draw)
        assert (found - expected).abs().max() < 0.02
        assert not found[expected == 0].any()


def test_a_seed_decides_whatever_else_is_in_the_batch():
    seeded = [Draw(1.0, seed=seed) for seed in range(50)]
    alone = [sample(LOGITS.clone(), [draw]).item() for draw in seeded]
    assert sample(LOGITS.repeat(57, 1), DRAWS + seeded)[7:].tolist() == alone
    assert len(set(alone)) > 4
