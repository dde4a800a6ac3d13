"""The one way to wrap a function of torch's, for the few places that no function mode sees."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from workbench.torchapi.modes import never_compiled, not_compiled_itself
from workbench.torchapi.tracebacks import drop_leading_frames

Function = Callable[..., Any]


class Target(NamedTuple):
    owner: Any
    name: str


ENGINE = Target(torch.autograd, "_engine_run_backward")
_MODES_SEE_BACKWARD = "handle_torch_function" in torch.autograd.backward.__code__.co_names
UNSEEN_BACKWARD = [] if _MODES_SEE_BACKWARD else [Target(torch.autograd, "backward")]
"""In torch 2.10, only `Tensor.backward` and `torch.autograd.grad` go to a function mode."""
CUSTOM_NODE_INIT = Target(BackwardCFunction, "__init__")
CUSTOM_BACKWARDS = [Target(BackwardCFunction, name) for name in ("apply", "apply_boxed")]
REGISTER_HOOK = Target(torch.autograd.Function, "_register_hook")
"""The engine asks this class to register the hooks of every node, builtin ones too."""
MODULE_INIT = Target(nn.Module, "__init__")
PARAMETER_NEW = [Target(each, "__new__") for each in (nn.Parameter, nn.UninitializedParameter)]
CLIP_BY_NORM = Target(nn.utils.clip_grad, "_clip_grads_with_norm_")
ATTENTION_CALLS = [
    Target(module, "_call_impl")
    for module in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
]
SCRIPT_CALLS = [Target(each, "__call__") for each in (torch.ScriptFunction, torch.ScriptMethod)]
ADD_PARAM_GROUP = Target(torch.optim.Optimizer, "add_param_group")
STEP_HOOKS: dict[int, Function] = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
ZERO_GRAD = Target(torch.optim.Optimizer, "zero_grad")
OPTIMIZER_UPDATES = [
    Target(sys.modules[f"torch.optim.{name}"], name)
    for name in "adadelta adagrad adam adamax asgd nadam radam rmsprop sgd".split()  # noqa: SIM905
]
GROUP_LISTINGS = [
    Target(getattr(torch.optim, name), "_init_group")
    for name in "Adadelta Adam Adamax ASGD NAdam RAdam RMSprop SGD".split()  # noqa: SIM905
]
DDP_BUFFER_BROADCAST = Target(nn.parallel.DistributedDataParallel, "_sync_buffers")
DDP_REDUCER_INIT = Target(nn.parallel.DistributedDataParallel, "_ddp_init_helper")
STORAGE_RESIZE = Target(torch.UntypedStorage, "resize_")
INCREMENT_VERSION = Target(torch._C, "_increment_version")
INFERENCE_ENTER = Target(torch.inference_mode, "__enter__")
SAVED_TENSORS_HOOKS_ENTER = Target(torch.autograd.graph.saved_tensors_hooks, "__enter__")
THREAD_STARTS = [
    Target(threading, name) for name in ("_start_new_thread", "_start_joinable_thread")
]
COMM_CALLS = [
    Target(nn.parallel.comm, name)
    for name in ("broadcast_coalesced", "reduce_add_coalesced", "scatter", "gather")
]
PARALLEL_APPLY_FILE = "torch/nn/parallel/parallel_apply.py"
REPLICATE = Target(nn.Module, "_replicate_for_data_parallel")
EXCEPTION_WRAPPER_INIT = Target(torch._utils.ExceptionWrapper, "__init__")
START_PROCESSES = [
    Target(sys.modules[name], "start_processes")
    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn")
]
DISTRIBUTION_CHECKS = [
    Target(torch.distributions.Distribution, name) for name in ("__init__", "_validate_sample")
]
GRAPH_REPLAY = Target(torch.cuda.CUDAGraph, "replay")
SHOW_WARNING = Target(warnings, "_showwarnmsg")


def wrap_excepthook(thread: Any, around: Function) -> None:
    """Programs and pytest replace `threading.excepthook`, so this wraps what calls it."""
    thread._invoke_excepthook = functools.partial(around, thread._invoke_excepthook)


class OwnHook(functools.partial[None]):
    """A node's hook that is ours, and so gets a `HookHandle`."""


def hook_for(function: Function) -> OwnHook:
    """Keeps `torch.compile` out of all that it calls, which takes a frame of Python's."""

    @never_compiled
    def hook(*args: Any) -> None:
        function(*args)

    return OwnHook(hook)


def wrap(original: Function, around: Function, find: Callable[[], object]) -> Function:
    """Calls `around(find(), original, *args, **kwargs)`, or just `original` if `find` gives None.

    It is inert while `torch.compile` traces it, and leaves no frame in a traceback.
    """

    @not_compiled_itself
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            found = None if is_dynamo_compiling() else find()
            if found is None:
                return original(*args, **kwargs)
            return around(found, original, *args, **kwargs)
        except BaseException as error:
            drop_leading_frames(error)
            raise

    return functools.update_wrapper(wrapper, original)


class Patch:
    """Puts a wrapper in place, and takes it out again."""

    def __init__(self, target: Target, around: Function, find: Callable[[], object]) -> None:
        self._target, self._around, self._find = target, around, find
        self._wrapper: Any = None
        self._own_original: Any = None

    def apply(self) -> None:
        owner, name = self._target
        original = getattr(owner, name, None)
        if self._wrapper is None and original is not None:
            self._own_original = vars(owner).get(name)
            self._wrapper = wrap(original, self._around, self._find)
            setattr(owner, name, self._wrapper)

    def revert(self) -> None:
        owner, name = self._target
        if self._wrapper is None:
            return
        current = vars(owner).get(name)
        if current is not self._wrapper:
            self._remove_from_closure(current)
            return
        if self._own_original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, self._own_original)
        self._wrapper = None

    def _remove_from_closure(self, other: object) -> None:
        """Someone has wrapped our wrapper, as torch.compile does with `Module.__init__`.

        If it is not in their closure, it stays where it is, inert.
        """
        for cell in getattr(other, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                if cell.cell_contents is self._wrapper:
                    cell.cell_contents = self._wrapper.__wrapped__
                    self._wrapper = None
                    return
