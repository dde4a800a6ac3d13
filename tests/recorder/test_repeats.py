"""A call that is logged as a repeat gives the rows that it would have given if read in full."""

import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from repeated import become_routine, one_round, wrong_nodes
from support import assert_located, finding_of, silent_finding_of
from torch import nn
from torch.distributions import Categorical, Normal

import workbench
from workbench.torchapi import graph

pytestmark = pytest.mark.usefixtures("routine")
ROUNDS = 5


def rounds_of(run, level):
    """The last round's rows, and how many of its ops were repeats."""
    torch.manual_seed(0)
    with workbench.trace(level) as trace:
        become_routine()
        for _ in range(ROUNDS):
            rows, repeats, loss = one_round(run)
            assert wrong_nodes([loss]) == []
            loss.backward()
    assert [finding for finding in trace.findings if finding.severity == "error"] == []
    return rows, repeats


def assert_repeated_rightly(run):
    rows, repeats = rounds_of(run, "light")
    assert rounds_of(run, "full") == (rows, 0)
    return repeats


def rnn():
    u, w, h = torch.ones(4, 4, requires_grad=True), torch.eye(4).requires_grad_(), torch.ones(2, 4)
    for x in torch.randn(5, 2, 4):
        h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
    return h.sum()


def views_and_writes():
    y = torch.ones(4, 6, requires_grad=True) * 2
    first, second = y.t().chunk(2)
    y = (first * second).clone()
    y += 1
    y[0] = 3
    y[1:].mul_(2)
    return (y.relu_() * y).max(dim=1).values.sum()


def shapes_that_follow_values():
    x = torch.randn(12, requires_grad=True).exp()
    return x[x > 1].sum() + x[(x < 1).nonzero()].sum() + x.masked_select(x > 0.5).sum()


def axes_that_follow_values():
    x = torch.ones(2, 3, requires_grad=True)
    sums = [x.sum(axis) for axis in torch.randint(2, (8,))]
    return torch.cat(sums).sum() * x.sum().item()


CONVOLUTIONS = nn.Sequential(
    nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 3)
)
ATTENTION = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
POLICY = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), nn.Softmax(dim=1))


def convolutions():
    return F.cross_entropy(CONVOLUTIONS(torch.randn(2, 2, 4, 4)), torch.tensor([0, 1]))


def attention():
    return ATTENTION(torch.randn(2, 3, 8)).square().mean()


def episode():
    choices = [Categorical(POLICY(state)) for state in torch.randn(3, 1, 4)]
    return torch.cat([each.log_prob(each.sample()) for each in choices]).sum()


@pytest.mark.parametrize(
    "run",
    [
        rnn,
        views_and_writes,
        shapes_that_follow_values,
        axes_that_follow_values,
        convolutions,
        attention,
        episode,
    ],
)
def test_the_rows_are_those_of_the_full_level(run):
    assert assert_repeated_rightly(run) >= 4


@pytest.mark.parametrize("run", [rnn, convolutions, attention, episode])
def test_under_autocast(run):
    """Each weight is cast at its first use, and that result is cached for the others."""
    assert assert_repeated_rightly(torch.autocast("cpu")(run)) >= 4


@pytest.mark.parametrize("run", [rnn, views_and_writes, convolutions, attention, episode])
def test_under_a_default_device(run):
    with torch.device("cpu"):
        assert assert_repeated_rightly(run) >= 4


def test_a_call_is_not_taken_for_the_same_one_under_another_default_device():
    weight, x = nn.Parameter(torch.ones(3)), torch.ones(3)

    def run():
        for device in ("cpu", "cpu", "cpu", "meta"):
            with torch.device(device):
                made = [torch.ones(3), torch.arange(3), torch.asarray(x), torch.as_tensor(x)]
                assert [each.device.type for each in made] == [device] * 4
        return (weight * x).sum()

    assert assert_repeated_rightly(run) >= 4


def test_a_call_still_repeats_after_many_shapes_have_come_and_gone():
    with workbench.trace("light"):
        become_routine()
        for step in range(6):
            _, repeats, _ = one_round(lambda: torch.ones(3))
            for size in range(2000 * (step == 4)):
                torch.empty(size, 0)
    assert repeats == 1


def test_a_call_is_not_taken_for_the_same_one_under_another_autocast():
    layer, x = nn.Linear(4, 4), torch.ones(2, 4)

    def run():
        total = 0
        for dtype in [None, torch.bfloat16, torch.float16] * 2:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                total = total + layer(x).float().sum()
        return total

    assert assert_repeated_rightly(run) >= 12


def test_a_cast_that_autocast_has_cached_with_no_graph():
    weight, x = nn.Parameter(torch.ones(4, 4)), torch.ones(2, 4, requires_grad=True)

    def run():
        total = weight.sum()
        for has_a_graph in (False, False, False, True):
            with torch.autocast("cpu"):
                with torch.set_grad_enabled(has_a_graph):
                    torch.ones(1, 4) @ weight
                total = total + (x.sin() @ weight).sum()
        return total

    assert assert_repeated_rightly(run) >= 4


def test_a_constructor_repeats_only_if_it_has_no_data():
    def made_from(data):
        def run():
            return torch.cat([torch.tensor(data), torch.ones(2, requires_grad=True)]).sum()

        return assert_repeated_rightly(run)

    assert made_from([]) == made_from([1.0]) + 1


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * a,
    lambda a, b: a @ b,
    lambda a, b: a.t(),
    lambda a, b: a.detach(),
    lambda a, b: a.clone().add_(b),
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(-1).view(2, 2),
    lambda a, b: a[0].expand(2, 2),
    lambda a, b: a.double().float(),
    lambda a, b: a * 0.0,
    lambda a, b: a * -0.0,
    lambda a, b: a * True,
    lambda a, b: torch.stack([a, b]).unbind()[1],
    lambda a, b: torch.add(a, b, alpha=2),
    lambda a, b: F.dropout(a, 0.5),
    lambda a, b: F.linear(a, b, b[0]),
    lambda a, b: torch.no_grad()(torch.neg)(a),
]
INDEX = st.integers(0, 20)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), INDEX, INDEX), min_size=1, max_size=12))
def test_so_are_those_of_any_program(steps):
    weight = nn.Parameter(torch.eye(2))

    def run():
        made = [weight, torch.rand(2, 2), torch.rand(2, 2, requires_grad=True)]
        for step, first, second in steps:
            made.append(step(made[first % len(made)], made[second % len(made)]))
        return (made[-1] + weight).sum()

    assert_repeated_rightly(run)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_a_change_between_two_like_calls_is_seen():
    layer, frozen = nn.Linear(3, 3), nn.Linear(3, 3)
    changes = [
        lambda: frozen.requires_grad_(False),
        lambda: setattr(layer.weight, "data", layer.weight.data.t()),
        lambda: frozen.requires_grad_(True),
        lambda: layer.load_state_dict(frozen.state_dict()),
        lambda: (layer.double(), frozen.double(), torch.set_default_dtype(torch.float64)),
    ]

    def rows_at(level):
        state, rounds = copy.deepcopy((layer.state_dict(), frozen.state_dict())), []
        with workbench.trace(level):
            become_routine()
            for change in changes:
                for count in range(ROUNDS + 1):
                    rows, _, loss = one_round(lambda: layer(frozen(torch.ones(2, 3))).sum())
                    loss.backward()
                    rounds.append(rows)
                    if count == ROUNDS - 1:
                        change()
        torch.set_default_dtype(torch.float32)
        for module, own in zip((layer, frozen), state, strict=True):
            module.load_state_dict(own, assign=True)
        return rounds

    try:
        assert rows_at("light") == rows_at("full")
    finally:
        torch.set_default_dtype(torch.float32)


def late_write():
    model = nn.Linear(3, 3)
    for step in range(20):
        y = model(torch.ones(2, 3)).exp()
        z = y if step == 19 else y.clone()
        z += 1  # @cause
        z.sum().backward()


def late_view():
    w = torch.ones(3, 3, requires_grad=True)
    for step in range(20):
        y = (w * 2).transpose(0, int(step == 19))  # @cause
        y.view(-1).sum().backward()


def late_index():
    table = nn.Embedding(19, 2)
    for step in range(20):
        table(torch.arange(2) * step).sum().backward()  # @cause


def late_nan():
    w = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([w], lr=0.01)
    for step in range(20):
        optimizer.zero_grad()
        y = w * (torch.ones(2) - 2 * (step == 19))
        z = y.log()  # @cause
        z.sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (late_write, "inplace-mutation"),
        (late_view, "noncontiguous-view"),
        (late_index, "op-error"),
    ],
)
def test_a_bug_among_repeats_gets_its_line(program, kind):
    assert_located(finding_of(program, "light"), kind)


def test_so_does_a_nan():
    assert_located(silent_finding_of(late_nan, "light"), "nonfinite")


def test_so_does_one_that_is_only_read_as_a_number():
    def program():
        w = nn.Parameter(torch.ones(2))
        for step in range(20):
            z = (w * (torch.ones(2) - 2 * (step == 19))).log()  # @cause
            if z.sum().item() == 0:
                z.sum().backward()
                w.grad = None

    assert_located(silent_finding_of(program, "light"), "nonfinite")


def test_a_repeats_warning_names_the_users_line():
    x = torch.ones(2, 2, requires_grad=True)
    with workbench.trace("light"), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        become_routine()
        for _ in range(ROUNDS):
            torch.var(x.detach()[:1, 0])
    assert [each.filename for each in warned] == [__file__] * ROUNDS


def test_a_repeat_keeps_no_tensor_alive():
    w = torch.ones(3, requires_grad=True)
    gc.disable()
    try:
        with workbench.trace("light"):
            become_routine()
            for _ in range(ROUNDS):
                _, repeats, y = one_round(lambda: (w * 2).exp())
                storage = weakref.ref(y.untyped_storage())
                del y, _
                assert storage() is None
    finally:
        gc.enable()
    assert repeats


def test_a_very_deep_graph_of_repeats_is_freed_on_a_small_stack():
    w = torch.ones(1, requires_grad=True)
    with workbench.trace("light"):
        become_routine()
        graphs = [w * 1]
        for _ in range(30_000):
            graphs[0] = graphs[0] * 1
        assert wrong_nodes(graphs) == []
    earlier = threading.stack_size(2**20)
    freeing = threading.Thread(target=graphs.clear)
    freeing.start()
    threading.stack_size(earlier)
    freeing.join()
    assert graphs == []


def test_a_distribution_still_refuses_bad_arguments(level):
    def refusal():
        with pytest.raises(ValueError) as caught:
            Normal(torch.zeros(2), -torch.ones(2), validate_args=True)
        return str(caught.value), [entry.name for entry in caught.traceback]

    untraced = refusal()
    with workbench.trace(level):
        assert refusal() == untraced


def test_a_distribution_compiles_into_one_graph(level):
    def log_prob(x):
        return Normal(x, 1.0, validate_args=False).log_prob(x * 2)

    x = torch.rand(3)
    with workbench.trace(level):
        compiled = torch.compile(log_prob, backend="eager", fullgraph=True)(x)
    assert torch.equal(compiled, log_prob(x))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_only_a_trace_that_has_repeats_is_asked_for_a_nodes_row():
    gc.collect()
    before = len(graph._tables)
    with workbench.trace("full") as first:
        rnn().backward()
    assert len(graph._tables) == before
    with workbench.trace("light") as second:
        become_routine()
        for _ in range(ROUNDS):
            rnn().backward()
        assert len(graph._tables) == before + 1
    del first, second
    gc.collect()
    assert len(graph._tables) == before


def test_a_node_is_looked_up_while_a_collection_frees_earlier_traces():
    node, thresholds = torch.ones(2, requires_grad=True).exp().grad_fn, gc.get_threshold()
    try:
        for allocations in range(12):  # One of these puts the collection inside the lookup.
            gc.set_threshold(0)
            tables = [graph.UnseenNodes() for _ in range(32)]
            for table in tables:
                table.cycle = table
                table.start()
            del tables, table
            gc.set_threshold(gc.get_count()[0] + allocations)
            assert graph.row_by_number(node) is None
            gc.collect(1)
    finally:
        gc.set_threshold(*thresholds)
