import pytest
import torch
from transformers.generation import logits_process as hf

from tests.support.forms import DEVICE, FORMS, each_form
from vllm_graft.kernels.sampling import Draw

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


def shares_by_transformers(draw, logits):
    if not draw.temperature:
        return (logits.max() == logits).float()[0]
    warpers = [hf.TemperatureLogitsWarper(draw.temperature), hf.TopKLogitsWarper(draw.top_k or 10**6)]
    warpers += [hf.TopPLogitsWarper(draw.top_p), hf.MinPLogitsWarper(draw.min_p)]
    return hf.LogitsProcessorList(warpers)(None, logits.clone()).softmax(-1)[0]


def interpreted(ops):
    return ops is not FORMS["torch"] and DEVICE.type == "cpu"


@each_form
@pytest.mark.parametrize("mixed", [DRAWS, DRAWS[:3], DRAWS[4:5]])
def test_a_mixed_batch_draws_from_transformers_distributions(ops, mixed):
    if interpreted(ops) and mixed is not DRAWS:
        pytest.skip("the interpreter is slow")
    torch.manual_seed(0)
    count, logits = 12 if interpreted(ops) else 8000, torch.full((1, 300), -torch.inf)
    logits[:, 5::40] = LOGITS  # in several of the Triton form's blocks
    tokens = ops.sample(logits.to(DEVICE).repeat(count * len(mixed), 1), mixed * count).view(count, -1).cpu()
    for draw, column in zip(mixed, tokens.T):
        found, expected = column.bincount(minlength=300) / count, shares_by_transformers(draw, logits)
        assert (found - expected).abs().max() < 1.8 * count**-0.5
        assert not found[expected == 0].any()


@pytest.mark.skipif("Triton" not in FORMS, reason="Triton is not installed")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "draw",
    [
        Draw(1.0, 20, 0.95),
        Draw(9.0, 3),
        Draw(0.7, top_p=0.5),
        Draw(1.0, top_p=0.97),
        Draw(2.0, 900, min_p=0.1),
        Draw(1.0, min_p=0.2),
    ],
)
def test_triton_keeps_transformers_tokens_of_a_large_vocabulary(draw, dtype):
    """A seed's noise does not depend on the rules. So a draw is that of a row from which Transformers cut the rest."""
    size, seeds = (248_321, 2000) if DEVICE.type == "cuda" else (4500, 3)
    logits = (3 * torch.randn(1, size, generator=torch.Generator().manual_seed(0))).to(dtype)
    shares = shares_by_transformers(draw, logits.float())
    cut = logits.masked_fill(logits < logits[0, shares > 0].min(), -torch.inf)  # with the last one's ties
    found, expected = (
        FORMS["Triton"].sample(row.to(DEVICE).expand(seeds, -1), [each._replace(seed=n) for n in range(seeds)])
        for row, each in [(logits, draw), (cut, Draw(draw.temperature, min_p=1e-20))]
    )
    assert found.tolist() == expected.tolist()


@each_form
def test_a_seed_decides_whatever_else_is_in_the_batch(ops):
    seeded, logits = [Draw(2.0, seed=seed) for seed in range(20)], LOGITS.to(DEVICE)
    alone = [ops.sample(logits, [draw]).item() for draw in seeded]
    assert ops.sample(logits.repeat(27, 1), DRAWS + seeded)[7:].tolist() == alone
    assert len(set(alone)) > 4


@each_form
@pytest.mark.parametrize("draw", DRAWS[4:])
def test_a_row_that_is_not_finite_is_marked(ops, draw):
    logits = torch.full((4, 5000), -torch.inf, device=DEVICE)
    logits[1:, 4321], logits[1, 7], logits[2, 4999] = 1, torch.nan, torch.inf
    assert ops.sample(logits, [draw] * 4).tolist() == [-1, -1, -1, 4321]
