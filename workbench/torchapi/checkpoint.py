"""Telling which run of which checkpointed region a frame belongs to."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

CHECKPOINT_FILE = "torch/utils/checkpoint.py"
_CALLERS = ("checkpoint", "_checkpoint_impl", "recompute_fn")
_REENTRANT_CALLERS = ("CheckpointFunction.forward", "CheckpointFunction.backward")


@dataclass(frozen=True, slots=True, eq=False)
class RegionRun:
    owner: ref[Any]
    """Torch's own object for the region, which both runs share."""
    is_recomputation: bool
    is_reentrant: bool
    task: int
    """The backward pass that it runs in, or -1."""


_latest: WeakKeyDictionary[Any, RegionRun] = WeakKeyDictionary()


def _run_of(owner: Any, is_recomputation: bool, is_reentrant: bool) -> RegionRun:
    """The same object each time, since a debugger can have a frame described anew."""
    run, task = _latest.get(owner), torch._C._current_graph_task_id()
    if run is None or (run.is_recomputation, run.task) != (is_recomputation, task):
        run = _latest[owner] = RegionRun(ref(owner), is_recomputation, is_reentrant, task)
    return run


def region_entered(frame: FrameType, installed_in: str | None) -> RegionRun | None:
    """For a frame that `torch.utils.checkpoint` called. None unless it is the region's function."""
    path = installed_in or ""
    is_plumbing = path == "contextlib.py" or (
        path.startswith("torch/") and not path.startswith("torch/nn/")
    )
    if is_plumbing or frame.f_back is None:
        return None
    caller = frame.f_back
    if caller.f_code.co_qualname in _REENTRANT_CALLERS:
        return _run_of(caller.f_locals["ctx"], caller.f_code.co_name == "backward", True)
    if caller.f_code.co_name not in _CALLERS:
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    pack: Any = inspect.unwrap(hooks[0]) if hooks else None
    code = getattr(pack, "__code__", None)
    if code is None or not code.co_filename.endswith("checkpoint.py"):
        return None
    cells = dict(zip(code.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return _run_of(cells["target_frame_ref"].cell_contents(), True, False)
    return _run_of(cells["frame"].cell_contents, False, False) if "frame" in cells else None


def recomputed_in(frame: FrameType | None) -> object:
    """What a reentrant checkpoint's function gave, if this is the frame that ran it again."""
    is_its_backward = frame and frame.f_code.co_qualname == _REENTRANT_CALLERS[1]
    return frame.f_locals.get("outputs") if frame and is_its_backward else None
