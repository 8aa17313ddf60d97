"""An instance that is optimised again for the one shape that it is bound to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from headrace.device.graph import Graph
from headrace.device.tensor import Tensor
from headrace.engines.ort.instance import OrtInstance
from headrace.shapes.specs import Array, Shape, Spec


def free_dimensions(specs: Iterable[Spec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size of each named dimension. A name that stands for two sizes stays free."""
    sizes: defaultdict[str, set[int]] = defaultdict(set)
    for spec in specs:
        for dim, size in zip(spec.dims or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(dim, str):
                sizes[dim].add(size)
    return {dim: found.pop() for dim, found in sizes.items() if len(found) == 1}


class FixedInstance:
    """Until `bind` it takes any shape, so a build compares its graph with a run that fixed nothing."""

    def __init__(self, create: Callable[[Mapping[str, int]], OrtInstance], specs: Sequence[Spec]) -> None:
        self._create, self._specs = create, specs
        self._instance, self._is_fixed = create({}), False
        self.stream = self._instance.stream

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        return self._instance.run(inputs, outputs)

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        sizes = free_dimensions(self._specs, {name: tensor.shape for name, tensor in inputs.items()})
        if sizes and not self._is_fixed:
            self._instance, self._is_fixed = self._create(sizes), True
        return self._instance.bind(inputs, outputs)

    def capture(self, run: Callable[[], None]) -> Graph:
        return self._instance.capture(run)
