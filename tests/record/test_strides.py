"""Our stride arithmetic against torch's own."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.record import strides
from workbench.record.tensors import TensorState


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    tensor = torch.empty(shape).permute(draw(st.permutations(range(len(shape)))))
    cuts = [slice(None), slice(None), slice(None, None, 2), slice(-2, None)]
    tensor = tensor[tuple(draw(st.sampled_from(cuts)) for _ in shape)]
    return tensor.expand([draw(st.sampled_from([1, 3])) if n == 1 else n for n in tensor.shape])


def state_of(tensor):
    return TensorState(tuple(tensor.shape), tensor.stride())


@settings(derandomize=True, max_examples=400, deadline=None)
@given(tensors(), st.data())
def test_a_view_fails_exactly_when_it_crosses_a_seam(tensor, data):
    target = []
    for _ in range(data.draw(st.integers(0, 3))):
        left = tensor.numel() // math.prod(target)
        target.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
    target.insert(data.draw(st.integers(0, len(target))), -1)
    try:
        tensor.view(target)
        fails = False
    except RuntimeError:
        fails = True
    assert bool(strides.seams_crossed(state_of(tensor), target)) == fails


@settings(derandomize=True, max_examples=200, deadline=None)
@given(tensors())
def test_a_tensor_is_contiguous_exactly_when_it_has_no_flaw(tensor):
    assert (not strides.contiguity_flaws(state_of(tensor))) == tensor.is_contiguous()
