"""A second device that is really the processor. Like a GPU, it refuses to mix its tensors with the host's, and a
captured graph repeats its kernels on the very tensors that it saw, without running any Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import ClassVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, aten = torch.device("cuda"), torch.ops.aten
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def placed(tensor, there):
    tensor.untyped_storage().on_gpu = there
    return tensor


class Graph:
    capturing: ClassVar[list] = []
    replays = 0

    def pool(self):
        return 0, 0

    def capture_begin(self, pool, capture_error_mode):
        self.kernels, self.before = [], []
        Graph.capturing.append(self)

    def capture_end(self):
        """A capture computes nothing."""
        Graph.capturing.pop()
        for tensor, value in reversed(self.before):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for kernel, args, kwargs, outputs in self.kernels:
            for kept, fresh in zip(outputs, tensors(kernel(*args, **kwargs)), strict=True):
                if kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)


class Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors((args, kwargs))
        there = any(map(on_gpu, inputs))
        if there and kernel not in MAY_MIX and any(t.ndim and not on_gpu(t) for t in inputs):
            raise RuntimeError(f"{kernel} was given tensors on two devices")
        graph = Graph.capturing[-1] if Graph.capturing else None
        if graph and kernel in (aten._local_scalar_dense.default, aten.nonzero.default) and there:
            raise RuntimeError(f"{kernel} waits for the GPU during a capture")
        if graph and kernel._schema.is_mutable:
            graph.before += [(t, t.clone()) for t in tensors(kwargs.get("out", args[0]))]
        if graph and kernel is aten.native_batch_norm.default:
            graph.before += [(t, t.clone()) for t in tensors(args[3:5])]
        aliases = tree_map(lambda t: t.detach() if isinstance(t, torch.Tensor) else t, (args, kwargs))
        result = kernel(*args, **kwargs)
        if there and kernel is not aten.copy_.default:
            for tensor in tensors(result):
                placed(tensor, True)
        if graph and torch.Tag.inplace_view not in kernel.tags:
            graph.kernels.append((kernel, *aliases, [t.detach() for t in tensors(result)]))
        return result


class Calls(TorchFunctionMode):
    def __torch_function__(self, call, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(call, "__name__", "")
        if name == "__get__" and call.__self__.__name__ == "device":
            return CUDA if on_gpu(args[0]) else call(*args)
        if name in ("numpy", "__array__") and on_gpu(args[0]) and not kwargs.get("force"):
            raise RuntimeError("a GPU's tensor was read as an array")
        if name == "one_hot":  # it makes a tensor below the level at which devices are pretended
            return (args[0][..., None] == placed(torch.arange(args[1]), on_gpu(args[0]))).long()
        if name in ("to", "cpu"):
            goals = [a for a in (*args[1:], kwargs.get("device")) if isinstance(a, str | torch.device | torch.Tensor)]
            there = on_gpu(args[0]) and name == "to"
            for goal in goals:
                there = on_gpu(goal) if isinstance(goal, torch.Tensor) else torch.device(goal) == CUDA
            result = call(*("cpu" if isinstance(a, str | torch.device) else a for a in args), **kwargs)
            if there != on_gpu(args[0]) and Graph.capturing:
                raise RuntimeError("a tensor changed devices during a capture")
            return result if there == on_gpu(args[0]) else placed(result.clone(), there)
        there = kwargs.get("device") is not None and torch.device(kwargs["device"]) == CUDA
        result = call(*args, **kwargs | ({"device": "cpu"} if there else {}))
        return placed(result, True) if there or (name == "new_tensor" and on_gpu(args[0])) else result


@contextmanager
def pretend_gpu(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    stand_ins = {"is_available": lambda: True, "CUDAGraph": Graph, "stream": nullcontext}
    for name in ("Stream", "current_stream", "manual_seed", "set_rng_state", "get_rng_state"):
        stand_ins[name] = lambda *_: stream
    with monkeypatch.context() as patch, Kernels(), Calls():
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        yield
