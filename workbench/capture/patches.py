"""Putting the wrappers in place while anything records, and taking them out after."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from workbench.capture import blame, compiled, data_parallel, optimizer_hooks, wrappers

_OPTIMIZERS = ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "sgd")


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self.owner, self.name, self._wrap = owner, name, wrap
        self._wrapper: Any = None
        self._own_original: Any = None

    def apply(self) -> None:
        original = getattr(self.owner, self.name, None)
        if self._wrapper is None and original is not None:
            self._own_original = vars(self.owner).get(self.name)
            self._wrapper = functools.update_wrapper(self._wrap(original), original)
            setattr(self.owner, self.name, self._wrapper)

    def revert(self) -> None:
        if self._wrapper is None:
            return
        current = vars(self.owner).get(self.name)
        if current is not self._wrapper:
            self._step_out_from_under(current)
            return
        if self._own_original is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self._own_original)
        self._wrapper = None

    def _step_out_from_under(self, other: object) -> None:
        """Someone has wrapped our wrapper, as torch.compile does with `Module.__init__`.

        If it is not in their closure, it stays where it is, inert.
        """
        for cell in getattr(other, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                if cell.cell_contents is self._wrapper:
                    cell.cell_contents = self._wrapper.__wrapped__
                    self._wrapper = None
                    return


PATCHES: tuple[Patch | optimizer_hooks.StepHook, ...] = (
    Patch(torch.autograd, "_engine_run_backward", wrappers.following_backward),
    Patch(BackwardCFunction, "__init__", wrappers.noting_apply),
    Patch(BackwardCFunction, "apply", wrappers.following_custom_backward),
    Patch(BackwardCFunction, "apply_boxed", wrappers.following_custom_backward),
    Patch(nn.Module, "__init__", wrappers.noting_construction),
    Patch(nn.MultiheadAttention, "_call_impl", wrappers.keeping_the_fast_path),
    Patch(nn.TransformerEncoderLayer, "_call_impl", wrappers.keeping_the_fast_path),
    Patch(nn.TransformerEncoder, "_call_impl", wrappers.keeping_the_fast_path),
    Patch(torch.optim.Optimizer, "add_param_group", optimizer_hooks.noting_parameters),
    optimizer_hooks.StepHook(),
    *(
        Patch(sys.modules[f"torch.optim.{name}"], name, optimizer_hooks.as_one_write)
        for name in _OPTIMIZERS
    ),
    Patch(nn.parallel.DistributedDataParallel, "_sync_buffers", data_parallel.noting_broadcast),
    Patch(torch.UntypedStorage, "resize_", data_parallel.noting_resize),
    Patch(torch._C, "_increment_version", compiled.noting_declared_writes),
    Patch(warnings, "_showwarnmsg", blame.reattributing),
)
