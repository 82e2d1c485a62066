import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.forms import DEVICE
from vllm_graft.engine import storage
from vllm_graft.engine.plan import Moves

pytestmark = pytest.mark.floor
PLACES = st.permutations(range(12))


@given(PLACES, PLACES, st.lists(st.integers(0, 11), max_size=12), st.sampled_from([1, 500, 1 << 20]))
def test_any_places_come_back_from_the_host(here, there, wanted, piece):
    layouts = [storage.Layout((3, 2), (5,), torch.float32), storage.Layout((), (7,), torch.bfloat16)]
    stored = storage.Storage(layouts, 12, 12, DEVICE, pin=DEVICE.type == "cuda")
    before = [tensor.normal_().clone() for tensor in stored.tensors]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_PIECE", piece)
        stored.apply(Moves(spills=list(zip(here, there)), loads=[(there[n], at) for at, n in enumerate(wanted)]))
    for dim, old, new in zip((2, 0), before, stored.tensors):
        expected = [*(here[n] for n in wanted), *range(len(wanted), 13)]
        assert torch.equal(new, old.index_select(dim, torch.tensor(expected, device=DEVICE)))
