"""What DDP and FSDP do from C++: writing to buffers, freeing storages, and refusing a step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from workbench.capture import mode_stack, modules
from workbench.capture.blame import drop_leading_frames, entries_of
from workbench.capture.checks.incidents import Describe
from workbench.capture.decode import Decoder, state_of
from workbench.capture.faults import contained
from workbench.capture.recorder import recorder_in_use
from workbench.capture.scopes import code_of
from workbench.capture.states import read_state
from workbench.capture.whole_calls import WholeWrite
from workbench.record import messages
from workbench.record.events import BROADCAST
from workbench.record.incidents import Holding, ReadyTwice, Replicated, Unreduced
from workbench.record.source import principal_place

Function = Callable[..., Any]
_BROADCAST = WholeWrite(BROADCAST)


def noting_broadcast(sync_buffers: Function) -> Function:
    """Wrap `DistributedDataParallel._sync_buffers`."""

    def _sync_buffers(self: Any) -> Any:
        try:
            recorder = None if is_dynamo_compiling() else recorder_in_use()
            if recorder is None:
                return sync_buffers(self)
            is_renamed = "forward_sync_buffers" in vars(self)
            setting = "forward_sync_buffers" if is_renamed else "broadcast_buffers"
            run = partial(sync_buffers, self)
            return _BROADCAST.record(recorder, _buffers_of(self), run, setting=setting)
        except BaseException as error:
            drop_leading_frames(error)
            raise

    return mode_stack.never_compiled(_sync_buffers)


def _buffers_of(model: Module) -> list[Tensor]:
    owned = (vars(module).get("_buffers", {}) for _, module in modules.descendants(model, ""))
    return [buffer for each in owned for buffer in each.values() if buffer is not None]


def noting_resize(resize: Function) -> Function:
    """Wrap `UntypedStorage.resize_`, by which FSDP frees and refills its gathered weights."""

    def resize_(self: Any, *args: Any, **kwargs: Any) -> Any:
        inspector = None
        with contained():
            recorder = None if is_dynamo_compiling() else recorder_in_use()
            if recorder and recorder.inspector.reads_values:
                inspector = recorder.inspector
                with DisableTorchFunction():
                    inspector.before_resize(self)
        try:
            result = resize(self, *args, **kwargs)
        except BaseException as error:
            drop_leading_frames(error)
            raise
        if inspector:
            with contained(), DisableTorchFunction():
                inspector.memory.allocations.resized(self)
        return result

    return mode_stack.never_compiled(resize_)


def refusal_behind(error: BaseException, message: str) -> Describe | None:
    """The parameters that an error of DDP's reducer knows only by number."""
    if (unreduced := messages.unreduced_indices(message)) is not None:
        frames = (entry.tb_frame for entry in reversed(entries_of(error.__traceback__)))
        selves = (f.f_locals.get("self") for f in frames if f.f_code.co_name.endswith("_forward"))
        engine = next((each for each in selves if isinstance(each, DistributedDataParallel)), None)
        indices, is_complete = unreduced
        return lambda decoder: Unreduced(tuple(_numbered(engine, indices, decoder)), is_complete)
    if (index := messages.index_marked_twice(message)) is not None:
        called = (modules.descendants(root, "") for root in modules.outermost.modules())
        engines = [m for tree in called for _, m in tree if isinstance(m, DistributedDataParallel)]
        return lambda decoder: ReadyTwice(
            tuple(each for engine in engines for each in _numbered(engine, [index], decoder))
        )
    return None


def _numbered(engine: Any, indices: list[int], decoder: Decoder) -> Iterator[Replicated]:
    if engine is None:
        return
    parameters = [
        (name, tensor)
        for name, tensor in engine.module.named_parameters()
        if tensor.requires_grad and name not in engine.parameters_to_ignore
    ]
    by_path = dict(modules.in_definition_order(engine.module))
    for name, tensor in (parameters[index] for index in indices if index < len(parameters)):
        steps = name.split(".")
        holders = [(by_path.get(".".join(steps[:i])), step) for i, step in enumerate(steps)]
        chain = tuple(_holding(m, step, decoder) for m, step in holders if m is not None)
        yield Replicated(name, state_of(read_state(tensor)), chain)


def _holding(module: Module, attribute: str, decoder: Decoder) -> Holding:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    site = modules.built_at.get(module)
    return Holding(
        attribute,
        code_of(code).place_of_line(code.co_firstlineno) if code else None,
        principal_place(decoder.stacks.at(*site)) if site else None,
    )
