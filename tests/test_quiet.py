import threading
import warnings

import pytest
import torch

import workbench
from workbench.common.quiet import without_warnings


def test_only_this_threads_warnings_are_dropped():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        with without_warnings():
            warnings.warn("ours", stacklevel=1)
            thread = threading.Thread(target=warnings.warn, args=("the program's",))
            thread.start()
            thread.join()
        assert warnings.filters == before
    assert [str(each.message) for each in caught] == ["the program's"]


def test_a_warning_of_our_own_names_the_line_that_asked():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with workbench.trace() as trace:
        weight.exp().sum().backward()
        optimizer.step()
        op = next(op for op in trace.ops if op.name == "exp")
        with pytest.warns(RuntimeWarning) as caught:
            trace.value(op)
    assert caught[0].filename == __file__
