"""A rehearsal's view of PyTorch's operators: it notes what a graph would freeze, and diverts every side effect."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from headrace.models.torch.cache import key_of
from headrace.models.torch.tensors import Named

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COPIES = (aten._to_copy, aten.copy_)
_PUTS = (aten.index_put, aten.index_put_, aten._index_put_impl_)
_STORES = (*_PUTS, aten.copy_, aten.index_copy_, aten.scatter_)
_LIKE_THEIR_INPUT = (aten._sample_dirichlet, aten.binomial)  # draws with no meta kernel
_HOLDERS = (torch.Tensor, tuple, list)
_READS = (aten._nested_tensor_from_mask, aten._nested_tensor_from_mask_left_aligned, aten._pack_padded_sequence)


class Operators(TorchDispatchMode):  # type: ignore[misc]
    """The dispatch mode that every operator of a rehearsal passes through."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile`, on any thread, would give up for good on what it meets meanwhile

    def __init__(self, inputs: Named, where: Any, is_native: bool, blanks: Iterable[Any] = ()) -> None:
        """Native code allocates out of sight, so its writes cannot be told from changes of state."""
        super().__init__()
        self.effect: str | None = None
        self.read: str | None = None
        self.draws, self.writes_inputs = False, is_native
        self.written: dict[int, Any] = {}
        """The model's own storages that it wrote to."""
        self.stores = False
        """Whether it put new values into one, as a cache does. Counters and statistics only accumulate."""
        self._weights: dict[int, Any] = {}
        """The storages that the run did not make."""
        self._made: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._where, self._is_native = where, is_native
        self._inputs = {key_of(tensor) for tensor in inputs.values()}
        self._blanks = set(map(key_of, blanks))
        self._own = self._inputs | self._blanks
        self._diverted: dict[int, Any] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}

    def lasting(self, outputs: Named) -> list[Any]:
        """After the run: the weights, and what it left in a cache, which may drop it while a graph still reads it."""
        passing = self._inputs.union(self._blanks, map(key_of, outputs.values()))
        return [*self._weights.values(), *(storage for key, storage in self._made.items() if key not in passing)]

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(op, "_schema"):
            if op.name() in ("cond", "while_loop"):
                self.read = self.read or f"it branches on values ({op.name()})"
            return op(*args, **kwargs)
        if _is_composite(op.name()):  # these arrive whole in inference mode
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        parameters = op._schema.arguments
        given = {p.name: p.default_value for p in parameters} | kwargs
        given.update(zip([p.name for p in parameters], args, strict=False))
        written = [given[p.name] for p in parameters if p.alias_info and p.alias_info.is_write]
        if given.get("training") and "backward" not in op.name():  # batch norm does not declare these
            written += [given.get("running_mean"), given.get("running_var")]
        taken = _tensors([*args, *kwargs.values()])
        if op is not aten.lift_fresh.default:
            self._weights.update((key_of(t), t.untyped_storage()) for t in taken if key_of(t) not in self._own)
        for tensor in _tensors(written):
            self._before_write(tensor, op)
        if self._diverted:
            args, kwargs = tree_map_only(torch.Tensor, self._divert, (args, kwargs))
        if _draws(op, given):
            self.effect, self.draws = self.effect or f"it draws random numbers ({op.name()})", True
            result = self._draw(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        made = _tensors(result)
        self.read = self.read or self._host_work(op, given, taken, made)
        fresh = {key_of(tensor): tensor.untyped_storage() for tensor in made if key_of(tensor) not in self._weights}
        self._own.update(fresh)
        self._made.update(fresh)
        return result

    def _before_write(self, tensor: Any, op: Any) -> None:
        key = key_of(tensor)
        self.writes_inputs |= key in self._inputs
        if key in self._own or self._is_native:
            return
        self.stores |= op.overloadpacket in _STORES
        if key not in self._diverted:
            self.written[key] = tensor.untyped_storage()
            self.effect = self.effect or f"it changes its own tensors in place ({op.name()})"
            self._diverted[key] = tensor.untyped_storage().clone()

    def _divert(self, tensor: Any) -> Any:
        if not _is_dense(tensor) or (storage := self._diverted.get(key_of(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        """From a copy of the model's own generator, since a seeded table may be cached. Otherwise zeros."""
        if (generator := kwargs.get("generator")) is not None:
            _, twin = self._generators.setdefault(generator._cdata, (generator, generator.clone_state()))
            return op(*args, **{**kwargs, "generator": twin})
        device = kwargs.get("device") or next((t.device for t in _tensors(args)), "cpu")
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]).zero_()
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        if any(parameter.name == "device" for parameter in op._schema.arguments):
            kwargs = {**kwargs, "device": torch.device("meta")}
        like = args[0] if op.overloadpacket in _LIKE_THEIR_INPUT else op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device=device), like)

    def _host_work(self, op: Any, given: dict[str, Any], taken: list[Any], made: list[Any]) -> str | None:
        family = op.overloadpacket
        places = {t.device for t in taken + made} if family in _COPIES else {t.device for t in taken if t.ndim}
        if (self._where in places and len(places) > 1) or (op is aten.lift_fresh.default and not made[0].is_cpu):
            return f"it copies between the host and the device ({op.name()})"
        if all(tensor.device != self._where for tensor in taken):
            return None
        if torch.Tag.data_dependent_output in op.tags or family in _READS:
            return f"it reads a tensor's values, as .item() or a branch does ({op.name()})"
        has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(given.get("indices")))
        if family in _PUTS:
            is_dynamic = has_mask and given["values"].numel() > 1
        else:
            is_dynamic = torch.Tag.dynamic_output_shape in op.tags and given.get("output_size") is None
            is_dynamic &= has_mask or family is not aten.index
        return f"a shape in it depends on values ({op.name()})" if is_dynamic else None


@cache
def _is_composite(name: str) -> bool:
    return bool(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
    )


def _draws(op: Any, given: dict[str, Any]) -> bool:
    """Attention and recurrent operators are marked as random even with their dropout off."""
    is_off = any(given.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _tensors(tree: Any) -> list[Any]:
    """Not `tree_leaves`, whose many calls would each wake the rehearsal's profiler."""
    if isinstance(tree, tuple | list):
        return [leaf for item in tree if isinstance(item, _HOLDERS) for leaf in _tensors(item)]
    return [tree] if _is_dense(tree) else []
