"""On the CPU allocator's real refusal, and on the wording of the others."""

import gc
import weakref

import pytest
import torch
from support import assert_located, finding_of, leaf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench
from workbench.engine import Engine
from workbench.record.failures import Failure
from workbench.record.messages import Shortage, is_out_of_memory, shortage
from workbench.record.owners import AllocatorStats, MemorySnapshot
from workbench.record.recording import Recording

TOO_MANY = 10**14
CUDA = (
    "CUDA out of memory. Tried to allocate 22.00 MiB. GPU 1 has a total capacity of 24.00 GiB of "
    "which 11.00 MiB is free. Including non-PyTorch memory, this process has 23.60 "
    "GiB memory in use."
)


def holders(finding):
    return {row[2]: (row[0], row[3]) for row in finding.table.rows}


def test_the_request_the_line_and_the_largest_holders(level):
    def program():
        model = nn.Sequential(nn.Linear(1000, 10_000, bias=False), nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 1000)).sum().backward()
        optimizer.step()
        losses = [model(torch.ones(1500, 1000)).sum() for _ in range(2)]
        torch.empty(TOO_MANY)  # @cause
        return losses

    finding = finding_of(program, level)
    assert_located(finding, "out-of-memory")
    assert finding.message == "empty asked for 400.0 TB, which cpu could not give"
    assert [row[:1] + row[2:4] for row in finding.table.rows[:2]] == [
        ("132.0 MB", "losses[*] -> grad_fn", "saved activations"),
        ("80.0 MB", "optimizer", "optimizer state"),
    ]
    assert holders(finding)["model.0.weight"] == ("40.0 MB", "parameters")
    assert holders(finding)["model.0.weight.grad"] == ("40.0 MB", "gradients")


def test_a_broadcast_is_pointed_out(level):
    def program():
        column = torch.ones(8_000_000, 1)
        column - column[:, 0]  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "out-of-memory")
    assert "broadcast to [8000000, 8000000]" in finding.fix.message


def test_in_a_backward_node(level):
    def program():
        huge = leaf(1).expand(TOO_MANY)
        huge[:2].sum().backward()  # @cause @node

    assert_located(finding_of(program, level), "out-of-memory", node=True)


def test_two_nodes_that_ask_for_as_much_are_both_suspects(routine):
    def program():
        huge = leaf(1).expand(TOO_MANY)
        (huge[:2].flip(0).sum() + huge[0]).backward()

    vague = finding_of(program, "light")
    suspects = {item.detail for item in vague.evidence if item.label == "suspect"}
    assert not vague.certain and suspects == {"SliceBackward0", "SelectBackward0"}


def test_in_a_custom_backward(level):
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.new_ones(TOO_MANY)  # @cause

    assert_located(
        finding_of(lambda: Greedy.apply(leaf()).sum().backward(), level), "out-of-memory"
    )


def test_outside_any_op(level):
    def program():
        torch.UntypedStorage(TOO_MANY)  # @cause

    assert_located(finding_of(program, level), "out-of-memory")


def test_one_that_the_program_handles_draws_nothing(level):
    with workbench.trace(level) as trace, pytest.raises(RuntimeError):
        torch.empty(TOO_MANY)
    assert trace.findings == []


def test_the_diagnosis_runs_no_op_and_no_code_of_the_programs(level):
    class Touchy:
        __slots__ = ("tensor",)

        def __getattribute__(self, name):
            touched.append(name)

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func)
            return func(*args, **kwargs)

    touched, ops, touchy = [], [], Touchy()
    touchy.tensor = leaf(20_000_000).exp()
    with pytest.raises(RuntimeError), Counting(), workbench.trace(level) as trace:
        torch.empty(TOO_MANY)
    assert holders(trace.findings[0])["touchy.tensor"][0] == "80.0 MB"
    assert (touched, ops) == ([], [torch.ops.aten.empty.memory_format])


def test_the_diagnosis_holds_nothing_afterwards():
    storages = []

    def program():
        cycle = [torch.ones(30_000_000)]
        cycle.append(cycle)
        del cycle
        local = torch.ones(5)
        storages.append(weakref.ref(local.untyped_storage()))
        torch.empty(TOO_MANY)

    gc.disable()
    try:
        with workbench.trace() as outer:
            try:
                with workbench.trace() as trace:
                    program()
            except RuntimeError:
                pass
        assert storages[0]() is None and outer.findings == []
    finally:
        gc.enable()
    assert trace.findings[0].table.rows[0][::3] == ("120.0 MB", "kept by a reference cycle")


def test_a_check_that_finds_no_memory_is_skipped_and_says_so_once(monkeypatch, capsys):
    monkeypatch.setattr(
        "workbench.recorder.values._in_memory_order", lambda _: torch.empty(TOO_MANY)
    )
    with workbench.trace() as trace:
        leaf().exp().sum().backward()
    (line,) = capsys.readouterr().err.splitlines()
    assert trace.findings == [] and "skipped for lack of memory" in line


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (CUDA, Shortage("cuda:1", 22 * 2**20, 24 * 2**30, 11 * 2**20, own=25_340_307_046)),
        ("CUDA error: out of memory", Shortage("cuda", None, None, None)),
        (
            "CUDA out of memory. Tried to allocate more than 1EB memory.",
            Shortage("cuda", None, None, None),
        ),
        (
            "MPS backend out of memory (...). Tried to allocate 256 bytes on",
            Shortage("mps", 256, None, None),
        ),
    ],
)
def test_other_allocators_words(message, expected):
    assert is_out_of_memory(message) and shortage(message) == expected


def diagnosis_of(allocated, in_reserve, suggests=True):
    """By now the failed call's temporary tensors are freed, so much seems to be in reserve."""
    message = (
        f"{CUDA} Of the allocated memory {allocated} is allocated by PyTorch, with 2.00 MiB "
        f"allocated in private pools (e.g., CUDA Graphs), and {in_reserve} is reserved by PyTorch "
        "but unallocated."
    ) + " If reserved but unallocated memory is large try setting ..." * suggests
    snapshot = MemorySnapshot((), {"cuda:1": AllocatorStats(allocated=10**9, reserved=3 * 10**9)})
    failure = Failure(1, "OutOfMemoryError", message, memory_snapshot=snapshot)
    return Engine().diagnose(Recording(failure=failure))


def test_fragmentation_and_what_no_tensor_accounts_for():
    finding = diagnosis_of("15.00 GiB", "8.00 GiB")
    assert "8.6 GB in reserve, but not in one piece" in finding.fix.message
    assert "of which 1.0 GB is in no tensor that was found" in finding.notes[1]


@pytest.mark.parametrize(
    "figures",
    [("23.00 GiB", "3.00 MiB"), ("23.00 GiB", "150.00 MiB"), ("15.00 GiB", "8.00 GiB", False)],
)
def test_an_ordinary_shortage_is_no_fragmentation(figures):
    assert diagnosis_of(*figures).fix.message.startswith("No tensor was found there.")


@pytest.mark.parametrize(
    ("limit", "words"), [("", "Other processes hold 21.5 GB"), ("3.17 GiB allowed; ", "limited to")]
)
def test_what_other_processes_hold_or_leave(limit, words):
    message = (
        "CUDA out of memory. Tried to allocate 98.00 MiB. GPU 0 has a total capacity of 24.00 GiB "
        "of which 11.00 MiB is free. Including non-PyTorch memory, this process has 4.00 GiB memory"
        f" in use. Process 845 has 19.99 GiB memory in use. {limit}Of the allocated memory ..."
    )
    finding = Engine().diagnose(Recording(failure=Failure(1, "OutOfMemoryError", message)))
    assert words in finding.fix.message + finding.notes[0]
    assert ("nvidia-smi" in finding.fix.message) == (not limit)
