"""Print what a step costs under bare tracers, each of which does one thing more than the last.

They diagnose nothing and guard against nothing, so they show how low a level's cost could go.
They are off during `optimizer.step()`.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import xxhash
from interleaving import ratios_of
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from workloads import WORKLOADS

CALLS_KEPT = 40_000


def state_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor._version, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class Empty(TorchFunctionMode):
    """a function mode that does nothing"""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class Calls(TorchFunctionMode):
    """and logs each call's line, operands and result"""

    def __init__(self) -> None:
        self.calls: deque[Any] = deque(maxlen=CALLS_KEPT)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        operands = [state_of(arg) for arg in args if type(arg) is Tensor]
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor:
            storage = weakref.ref(result.untyped_storage())
            self.calls.append((frame.f_code, frame.f_lasti, operands, state_of(result), storage))
            self.made(result)
        return result

    def made(self, result: Tensor) -> None:
        pass


class Nodes(Calls):
    """and each node's name and edges: what `light` promises"""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: deque[Any] = deque(maxlen=CALLS_KEPT)

    def made(self, result: Tensor) -> None:
        if (node := result.grad_fn) is not None:
            edges = [(p.metadata.get("id"), slot) for p, slot in node.next_functions if p]
            node.metadata["id"] = id(node)
            self.nodes.append((type(node), edges))


class Gradients(Nodes):
    """and the gradients that each node receives and sends"""

    def __init__(self) -> None:
        super().__init__()
        self.runs: deque[Any] = deque(maxlen=CALLS_KEPT)

    def made(self, result: Tensor) -> None:
        super().made(result)
        if result.grad_fn is not None:
            result.grad_fn.register_hook(self.ran)

    def ran(self, sent: Any, received: Any) -> None:
        self.runs.append([state_of(each) for each in (*sent, *received) if each is not None])


class Values(Gradients):
    """and a sum of each result and gradient, and a digest: less than `full` promises"""

    def made(self, result: Tensor) -> None:
        super().made(result)
        result.detach().sum().item()
        xxhash.xxh3_64_intdigest((ctypes.c_char * result.nbytes).from_address(result.data_ptr()))

    def ran(self, sent: Any, received: Any) -> None:
        super().ran(sent, received)
        for gradient in sent:
            if gradient is not None and gradient is not received[0]:
                gradient.sum().item()


@contextlib.contextmanager
def outside_the_optimizer(mode: TorchFunctionMode) -> Iterator[None]:
    with (
        mode,
        register_optimizer_step_pre_hook(lambda *_: mode.__exit__(None, None, None)),
        register_optimizer_step_post_hook(lambda *_: mode.__enter__()),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    for name in WORKLOADS:
        tracers = (Empty, Calls, Nodes, Gradients, Values) if name == "RNN" else (Empty, Nodes)
        ways = {each.__doc__: partial(outside_the_optimizer, each()) for each in tracers}
        ratios = ratios_of(name, ways, rounds)
        print(name, *(f"  {ratios[way].ratio:5.2f}  {way}" for way in ways), sep="\n", flush=True)


if __name__ == "__main__":
    main()
