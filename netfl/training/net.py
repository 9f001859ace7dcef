"""A torch module, and the flat form in which its copies are stored, sent and averaged."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netfl.data.dataset import Dataset
from netfl.errors import InputError


class State(NamedTuple):
    """A model. In an update, `parameters` is the difference from the model received; `buffers` never is."""

    parameters: Tensor  # the trainable ones
    buffers: Tensor  # batch-norm statistics and counters, in 64 bits; they are averaged, never optimised


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules draw from torch's global generator. Lend it to them seeded, and give it back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Net:
    def __init__(self, module: nn.Module, dataset: Dataset) -> None:
        self.module = module.to("cpu", torch.float32)
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise InputError("has no trainable parameters")
        self._sample = torch.from_numpy(dataset.train.x[:1])
        self.shape, self.activations = self._probe(dataset)
        stored = module.state_dict()
        self._buffer_names = [name for name, _ in module.named_buffers() if name in stored]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.initial = State(torch.cat([p.detach().flatten() for p in self.parameters]), self.read_buffers())

    def _probe(self, dataset: Dataset) -> tuple[tuple[int, ...], int]:
        """The shape in which the module takes a sample, and the values that its layers output for one.

        A module does not say what it takes, so the forms are tried in turn: flat, as stored, without a lone channel,
        and the same as whole numbers, for an embedding.
        """
        shapes = [tuple(self._sample.shape[1:]), dataset.shape, dataset.shape[dataset.shape[0] == 1 :]]
        outputs: list[object] = []
        hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2])) for layer in self.module.modules()]
        problems = []
        try:
            for whole, shape in product(
                [False, True][: 1 + bool((self._sample % 1 == 0).all())], dict.fromkeys(shapes)
            ):
                outputs.clear()
                x = self._sample.view(1, *shape).repeat_interleave(2, 0)
                try:
                    with torch.no_grad():
                        scores = self.module.eval()(x.long() if whole else x)
                except Exception as error:  # whatever the user's code raises for a wrong shape
                    problems.append(str(error).partition("\n")[0] or type(error).__name__)
                    continue
                if not (isinstance(scores, Tensor) and scores.ndim == 2 and len(scores) == 2):
                    problems.insert(0, "it must return one row of class scores for each sample")
                    continue
                if scores.shape[1] < dataset.classes:
                    raise InputError(f"has {scores.shape[1]} outputs, but the data have {dataset.classes} classes")
                if whole:
                    self.module.register_forward_pre_hook(lambda _, inputs: inputs[0].long())
                return shape, sum(output.numel() for output in outputs if isinstance(output, Tensor)) // 2
        finally:
            for hook in hooks:
                hook.remove()
        raise InputError(f"does not take samples of shape {dataset.shape}, flat or as they are: {problems[0]}")

    def pair(self) -> Tensor:
        """A batch to try the module on."""
        return self._sample.view(1, *self.shape).repeat_interleave(2, 0).to(self.parameters[0].dtype)

    def _buffers(self) -> list[Tensor]:
        return [self.module.get_buffer(name) for name in self._buffer_names]  # by name: a module may rebind one

    def read_buffers(self) -> Tensor:
        return torch.cat([torch.empty(0, dtype=torch.float64), *(b.detach().flatten() for b in self._buffers())])

    @torch.no_grad()
    def load(self, state: State) -> None:
        for parameter, values in zip(self.parameters, state.parameters.split(self.sizes), strict=True):
            parameter.copy_(values.view(parameter.shape))
        if buffers := self._buffers():
            for buffer, values in zip(buffers, state.buffers.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_((values if buffer.is_floating_point() else values.round()).view(buffer.shape))

    def state_dict(self, state: State) -> dict[str, Tensor]:
        self.load(state)
        return {name: value.clone().contiguous() for name, value in self.module.state_dict().items()}

    def flop_per_sample(self) -> int:
        """Forward and backward, as torch counts them: matrix products and convolutions, at two operations a term."""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        # The counter does not see into the fused LSTM and attention kernels.
        with (
            warnings.catch_warnings(action="ignore"),
            torch.backends.mkldnn.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
            torch.enable_grad(),
            seeded(0),
            FlopCounterMode(display=False) as counter,
        ):
            self.module.eval()(self.pair()).sum().backward()
        self.module.zero_grad()
        if not counter.get_total_flops():
            raise InputError("torch counts no operations in this model; give devices a sample_time", "model")
        return int(counter.get_total_flops()) // 2
