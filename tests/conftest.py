import contextlib
import gc
import os
import sys

import pytest
import torch

from workbench import compiled
from workbench.common import faults
from workbench.common.settings import settings
from workbench.torchapi.frames import LiveFrame

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)


@pytest.fixture(params=["light", "full"])
def level(request):
    """The light level's first steps are as the full level's, so this starts it past them."""
    if request.param == "light":
        request.getfixturevalue("routine")
    return request.param


@pytest.fixture
def routine(monkeypatch):
    """The light level as it is late in a run, when nothing is new."""
    monkeypatch.setattr("workbench.recorder.probes.novelty.FIRST_PASSES", 0)


def _false_only_to_others(_scope):
    """A LiveFrame is false for pdb's sake, so our own code has to compare it with None."""
    assert not sys._getframe(1).f_globals["__name__"].startswith("workbench")
    return False


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Many tests collect or search the heap, which is slow once transformers has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    """Our faults are swallowed by design, so every test checks that there was none."""
    torch.manual_seed(0)
    monkeypatch.setattr(faults, "first_fault", None)
    monkeypatch.setattr(faults, "device_failed_at", 0)
    monkeypatch.setattr(faults, "has_lacked_memory", False)
    for name, value in vars(settings).items():
        monkeypatch.setattr(settings, name, value)
    if not compiled.IS_IN_USE:  # A compiled class cannot be changed.
        monkeypatch.setattr(LiveFrame, "__bool__", _false_only_to_others)
    yield
    assert faults.first_fault is None, faults.first_fault
    assert torch._C._len_torch_function_stack() == 0


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request, _clean_slate):
    """`--workbench-device` moves a test's tensors there, unless it places them itself."""
    chosen = os.environ.get("WORKBENCH_DEVICE")
    moves = chosen and not request.node.get_closest_marker("gpu")
    with torch.device(chosen) if moves else contextlib.nullcontext():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """And those that its module makes as it is imported."""
    chosen = os.environ.get("WORKBENCH_DEVICE")
    moves = chosen and session.config.option.markexpr != "gpu"
    with torch.device(chosen) if moves else contextlib.nullcontext():
        return (yield)


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) is None:
        return
    has_stand_in = marker.kwargs.get("stand_in") and "python_device" in sys.modules
    if not (has_stand_in or torch.cuda.is_available()):
        pytest.skip("no CUDA device")


@pytest.fixture(params=["at once", "deferred"])
def readings(request, monkeypatch):
    """An accelerator's values are fetched only when a pass ends. This does so on the CPU."""
    if request.param == "deferred":
        monkeypatch.setattr("workbench.recorder.values.is_cpu", lambda _tensor: False)
    return request.param


@pytest.fixture
def swapping_tensors():
    """`load_state_dict` and `Module.to` then swap each parameter with a new one."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)
