"""One step's delta rule, as a layer sees it."""

from collections.abc import Callable, Sequence

from vllm_graft.kernels.delta.chunked import Chunked
from vllm_graft.kernels.delta.spec import Caches, Form, Layers, Run, Tensor, Walk
from vllm_graft.kernels.delta.stepped import Stepped
from vllm_graft.kernels.upload import Upload


class Recurrence:
    def __init__(
        self,
        walks: Sequence[Walk],
        runs: Sequence[Run],
        layers: Layers,
        caches: Caches,
        upload: Upload,
        stepped: Callable[..., Form] = Stepped,
        chunked: Callable[..., Form] = Chunked,
    ) -> None:
        """The walks are of one length, and their rows come first."""
        self._width, self._walked = layers.heads * layers.value_size, sum(len(walk.targets) for walk in walks)
        self._forms = [form(some, layers, caches, upload) for form, some in [(stepped, walks), (chunked, runs)] if some]

    def __call__(self, layer: int, projected: Tensor) -> Tensor:
        out = projected.new_empty((projected.shape[0], self._width))
        if len(self._forms) == 1:
            self._forms[0](layer, projected, out)
        else:
            (stepped, chunked), walked = self._forms, self._walked
            stepped(layer, projected[:walked].clone(), out[:walked])  # it keeps its input, and a view would keep all
            chunked(layer, projected[walked:], out[walked:])
        return out
