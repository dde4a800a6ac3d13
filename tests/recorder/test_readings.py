import gc
import math
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import leaf
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.record.readings import NonfiniteGradient
from workbench.recorder import values as module
from workbench.recorder.mode import recorder_in_use
from workbench.recorder.probes.finiteness import FinitenessProbe
from workbench.recorder.values import ValueReader, has_nonfinite
from workbench.torchapi.tensors import read_state

DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def digest(tensor):
    readings = ValueReader()
    reading = readings.digest(tensor)
    readings.fetch()
    assert reading
    return reading


@pytest.mark.parametrize("at_hand", [True, False])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DTYPES), st.integers(2, 1200), st.booleans(), st.data())
def test_a_digest_follows_its_own_elements_and_their_order(at_hand, dtype, rows, turned, data):
    memory = torch.zeros(rows, 3, dtype=dtype)
    view = memory[:, :2].t() if turned else memory[:, :2]
    here, there = data.draw(st.lists(st.integers(0, rows - 1), min_size=2, max_size=2, unique=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "is_cpu", lambda _: at_hand)
        empty = digest(view)
        memory[:, 2] = 1
        assert digest(view) == empty
        memory[here, 0] = 1
        one = digest(view)
        memory[here, 0], memory[there, 0] = 0, 1
        assert empty != one != digest(view) != empty


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([1, 7, 1365, 1366, 3000]),
    st.sampled_from([lambda m: m, lambda m: m.t(), lambda m: m[:, 1], lambda m: m[-1:, 1:]]),
    st.data(),
)
def test_a_tensor_has_nonfinite_only_by_a_nan_or_an_infinity_of_its_own(dtype, rows, view_of, data):
    largest = torch.finfo(dtype).max
    extremes = st.sampled_from([math.nan, -math.nan, math.inf, -math.inf, largest, -largest])
    memory = torch.ones(rows, 3, dtype=dtype)
    for value in data.draw(st.lists(extremes, max_size=3)):
        memory[data.draw(st.sampled_from([0, -1])), data.draw(st.integers(0, 2))] = value
    view = view_of(memory)
    assert has_nonfinite(ValueReader().finiteness(view, read_state(view))) == (
        not view.isfinite().all()
    )


def test_deferred_values_are_fetched_only_when_the_pass_ends(monkeypatch):
    monkeypatch.setattr(module, "is_cpu", lambda _: False)
    with workbench.trace(), torch.profiler.profile() as profile:
        leaf().exp().sin().sum()
    names = {event.name for event in profile.events()}
    assert "aten::aminmax" in names and "aten::item" not in names


def test_the_checks_keep_no_memory_alive(readings):
    storages = []

    def noted(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def program():
        w = noted(leaf())
        optimizer = torch.optim.SGD([w])
        for _ in range(2):
            y = noted(checkpoint(torch.nn.Tanh(), w, use_reentrant=False).exp())
            y.data.mul_(2)
            noted(noted(-y).log()).sum().backward()
            optimizer.step()

    program()  # The first optimizer imports much, and that leaves cycles.
    storages.clear()
    gc.disable()
    try:
        with workbench.trace() as trace:
            program()
            assert [storage() for storage in storages] == [None] * 7
    finally:
        gc.enable()
    assert {f.kind for f in trace.findings} == {"silent-mutation", "nonfinite", "stale-gradient"}


@pytest.mark.parametrize("view_of", [lambda m: m, lambda m: m.permute(2, 0, 1), lambda m: m[:, 1:]])
def test_a_summary_does_not_depend_on_the_size_of_the_pieces(view_of, monkeypatch):
    tensor = view_of(torch.randn(3, 41, 53))
    tensor[0, 0, 0], tensor[-1, -1, -1] = math.nan, -math.inf
    whole = ValueReader().summary(tensor)
    assert whole[3] == 2
    for elements in (40, 1021, 1500):
        monkeypatch.setattr(module, "_PIECE_BYTES", 16 * elements)
        assert ValueReader().summary(tensor) == pytest.approx(whole, rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view_of", [lambda m: m, lambda m: m[:, 1:]])
def test_a_digest_in_pieces_sees_each_of_them(readings, dtype, view_of, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 2**19)
    monkeypatch.setattr(module, "_PIECE_BYTES_ON_A_DEVICE", 2**19)
    tensor = view_of(torch.randn(600, 1001, dtype=dtype))
    seen = [digest(tensor), digest(tensor.neg_())]
    for row in range(0, 600, 59):
        tensor[row, 2:4] = tensor[row, 2:4].flip(0)
        seen.append(digest(tensor))
    assert len(set(map(tuple, seen))) == len(seen) and digest(tensor) == seen[-1]


def test_a_loop_with_no_backward_call_remembers_few_storages(monkeypatch):
    monkeypatch.setattr(module, "is_cpu", lambda _: False)
    x = torch.ones(3)
    with workbench.trace(), torch.no_grad():
        for _ in range(2000):
            x = x.cos()
        assert 0 < len(recorder_in_use().probes.get(FinitenessProbe)._rewritten) < 300


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 31, 32, 33, 75, 5000])
def test_a_nan_is_seen_at_any_element_and_none_beside_the_tensor(dtype, count):
    def is_flagged(view):
        return has_nonfinite(ValueReader().finiteness(view, read_state(view)))

    memory = torch.full((count + 2,), math.nan, dtype=dtype)
    view = memory[1:-1].normal_()
    assert ValueReader().finiteness(view, read_state(view)) is module.FINITE
    for index in range(count)[-75:]:
        view[index] = (math.nan, -math.inf)[index % 2]
        assert is_flagged(view), index
        view[index] = 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [2, 1021 * 127 * 4, 1021 * 127 * 8 + 6])
def test_a_digest_on_a_device_follows_the_values_wherever_they_lie(dtype, count, monkeypatch):
    monkeypatch.setattr(module, "is_cpu", lambda _: False)
    unaligned = torch.randn(count + 1, dtype=dtype)[1:]
    assert digest(unaligned) == digest(unaligned.clone())
    changed = [-unaligned, unaligned.flip(0), unaligned.roll(count // 2), unaligned * 2]
    assert digest(unaligned) not in map(digest, changed)


def calls_of(name, program):
    with torch.profiler.profile() as profile:
        program()
    return sum(event.name == name for event in profile.events())


def test_a_device_reads_each_gradient_once(monkeypatch):
    monkeypatch.setattr(module, "is_cpu", lambda _: False)

    def reads(depth):
        with workbench.trace():
            for _ in range(4):  # The first three passes are also read as a spike's yardstick.
                h = leaf(2, 3)
                for _ in range(depth):
                    h = (h.sin().t() + 1).t().unsqueeze(0).squeeze(0)
                count = calls_of("aten::aminmax", h.sum().backward)
        return count

    assert reads(30) - reads(10) == 20


def test_a_large_tensor_takes_a_device_few_kernels(monkeypatch):
    monkeypatch.setattr(module, "is_cpu", lambda _: False)
    activations = torch.ones(2**25, dtype=torch.bfloat16)
    for of_signs in (False, True):
        assert calls_of("aten::sum", partial(ValueReader().digest, activations, of_signs)) == 3


def by_a_sum(h):
    return h.sum() * 3e38 + h.sum() * 3e38


def through_data(h):
    h.register_hook(lambda gradient: gradient.data.__setitem__(0, math.nan))
    return (h * 2).sum()


def through_numpy(h):
    h.register_hook(lambda gradient: gradient.numpy().fill(math.nan))
    return (h * 2).sum()


def in_a_slice(h):
    return (torch.cat([h, leaf().cos()]) * ends_in_a_nan()).nansum()


def ends_in_a_nan():
    return torch.tensor([1.0] * 7 + [math.nan])


@pytest.mark.parametrize("spoil", [by_a_sum, through_data, through_numpy, in_a_slice])
def test_reading_a_gradient_once_changes_no_row(spoil, monkeypatch):
    def rows():
        with workbench.trace():
            written, probe = [], recorder_in_use().probes.get(FinitenessProbe)
            probe.write = written.append
            spoil(leaf().sin().view(2, 2).view(4)).backward()
        found = [each for each in written if isinstance(each, NonfiniteGradient)]
        return [(each.node.name, each.value, each.received_finite) for each in found]

    at_once = rows()
    monkeypatch.setattr(module, "is_cpu", lambda _: False)
    assert rows() == at_once != []
