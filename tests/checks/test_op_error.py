import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_located, evidence, finding_of, findings_of
from torch import nn

import workbench
from workbench.torchapi import devices

KIND = "op-error"


def test_lists_each_argument_and_where_it_came_from(level):
    def program():
        layer = nn.Linear(5, 2)  # @built
        x = torch.ones(3, 4)  # @made
        layer(x)  # @cause

    finding = finding_of(program, level)
    assert_located(finding, KIND)
    assert evidence(finding, "input").detail == "float32 [3, 4], from ones"
    assert "@made" in evidence(finding, "input").place.source
    assert evidence(finding, "weight").detail == "float32 [2, 5], layer.weight"
    assert "@built" in finding.fix.place.source


def test_follows_a_dtype_back_to_where_it_came_in(level):
    def program():
        x = torch.ones(3, 3)
        x = x * torch.ones(3, dtype=torch.float64)  # @since
        torch.ones(3, 3) @ x.relu().t()  # @cause

    finding = finding_of(program, level)
    assert_located(finding, KIND)
    since = program.__code__.co_firstlineno + 2
    assert f"other is float64 since tests/checks/test_op_error.py:{since}" in finding.fix.message


LABELS = torch.tensor([0, 1, 1, 0])
OTHER_TARGETS = {
    "a column": ((4, 3), LABELS[:, None], "target.squeeze(1)"),
    "one-hot": ((4, 2), F.one_hot(LABELS), "target.argmax(1)"),
    "one score": ((4,), LABELS, "target.float()"),
    "a column of scores": ((4, 1), LABELS[:, None], "target.float()"),
}


@pytest.mark.parametrize("name", OTHER_TARGETS)
def test_targets_that_cross_entropy_refuses(name, level):
    shape, target, advice = OTHER_TARGETS[name]
    scores = torch.randn(shape, requires_grad=True)
    fix = finding_of(lambda: F.cross_entropy(scores, target), level).fix
    assert f"`{advice}`" in fix.message
    loss = F.binary_cross_entropy_with_logits if "binary" in fix.message else F.cross_entropy
    assert findings_of(lambda: loss(scores, eval(advice, {"target": target})).backward()) == []
    assert scores.grad.all()


@pytest.mark.parametrize("in_a_layer", [True, False])
def test_a_mask_of_integers_keeps_its_meaning(in_a_layer, level):
    layer, x, mask = nn.MultiheadAttention(4, 1), torch.randn(3, 4), torch.tensor([1, 1, 0])

    def attend(keys, mask=None):
        if in_a_layer:
            return layer(x, keys, keys, key_padding_mask=mask)[0]
        return F.scaled_dot_product_attention(x, keys, keys, mask)

    fix = finding_of(lambda: attend(x, mask), level).fix
    (advice,) = re.findall(r"`\w+_mask([^`]+)`[^`]+ 1 marks what to attend to", fix.message)
    torch.testing.assert_close(attend(x, eval(f"mask{advice}")), attend(x[:2]))


def test_a_leaf_is_not_told_to_become_its_copy(level):
    def program():
        weight = torch.ones(3, requires_grad=True)
        weight.double()
        torch.ones(3).double() @ weight

    assert finding_of(program, level).fix.message.endswith("Convert one with `.to(...)`.")


def test_shows_devices(level):
    finding = finding_of(lambda: torch.ones(2) + torch.ones(2, device="meta"), level)
    assert evidence(finding, "other").detail.startswith("float32 [2] on meta")
    assert "The devices differ" in finding.fix.message


def test_the_odd_one_out_of_a_long_list_is_shown(level):
    finding = finding_of(lambda: torch.stack([torch.ones(2)] * 20 + [torch.ones(3)]), level)
    assert evidence(finding, "tensors[20]").detail.startswith("float32 [3]")
    assert finding.evidence[-1].detail == "and 13 more tensors"


def test_the_range_of_the_indices_is_given(level):
    finding = finding_of(lambda: nn.Embedding(4, 2)(torch.tensor([1, 9])), level)
    assert "values 1 to 9" in evidence(finding, "input").detail


def asks_for_a_missing_dimension():
    torch.ones(2).size(3)  # @cause


def passes_an_array():
    table = np.ones((2, 3))
    nn.Linear(3, 1)(table)  # @cause


def passes_a_reversed_array():
    torch.from_numpy(np.ones(3)[::-1])  # @cause


def passes_a_float_size_to_a_result():
    torch.ones(4).exp().view(2.0, 2)  # @cause


def passes_no_list():
    a = torch.ones(2)
    torch.cat(a, a)  # @cause


def misspells_a_keyword():
    a = torch.ones(2)
    a.transpose(0, 0, dims=1)  # @cause


def fails_a_layers_own_check():
    nn.BatchNorm2d(3)(torch.ones(3, 3))  # @cause


def starts_backward_from_a_vector():
    (torch.ones(2, requires_grad=True) * 2).backward()  # @cause


def fails_inside_the_optimizer():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = torch.ones(3)
    optimizer.step()  # @cause


def is_wrapped_in_another_error():
    try:
        torch.ones(2) + torch.ones(3)  # @cause
    except RuntimeError as error:
        raise ValueError("training failed") from error


def raises_in_a_hook():
    def hook(grad):
        raise KeyError("layer")  # @cause

    x = torch.ones(2, requires_grad=True) * 1
    x.register_hook(hook)
    x.sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        *(asks_for_a_missing_dimension, passes_an_array, passes_no_list, misspells_a_keyword),
        *(fails_a_layers_own_check, starts_backward_from_a_vector),
        *(passes_a_reversed_array, passes_a_float_size_to_a_result),
        *(fails_inside_the_optimizer, is_wrapped_in_another_error, raises_in_a_hook),
    ],
)
def test_names_the_call(program, level):
    assert_located(finding_of(program, level), KIND)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_builtin_node_that_fails(retain_graph, level):
    def program():
        x = torch.ones(3, requires_grad=True)
        y = torch.special.zeta(x.exp() + 1, torch.ones(3))  # @cause @node
        loss = (y.view(1, 3) + 1).tanh().mean()
        loss.backward(retain_graph=retain_graph)

    assert_located(finding_of(program, level), KIND, node=True)


def test_an_op_with_no_derivative(level):
    def program():
        x = torch.ones(3, requires_grad=True).exp()
        y = torch.floor_divide(x, 2)  # @cause @node
        y.contiguous().sum().backward()

    assert_located(finding_of(program, level), KIND, node=True)


def divides_by_zero():
    torch.ones(2).sum().item() / 0


def mistypes_in_a_forward():
    class Net(nn.Module):
        def forward(self, x):
            return self.missing(x)

    nn.Sequential(Net())(torch.ones(2))


def misuses_a_function_named_like_torchs():
    def mean(values):
        return values

    mean.__qualname__ = "mean"
    mean(1, 2)


def fails_after_handling_an_error():
    try:
        torch.ones(2) + torch.ones(3)
    except RuntimeError:
        {}["key"]


def raises_the_same_words():
    try:
        torch.ones(2).view(3)
    except RuntimeError as error:
        words = str(error)
    raise RuntimeError(words)


@pytest.mark.parametrize(
    "program",
    [
        *(divides_by_zero, mistypes_in_a_forward, misuses_a_function_named_like_torchs),
        *(fails_after_handling_an_error, raises_the_same_words),
    ],
)
def test_an_error_that_is_not_torchs_gets_nothing(program, level):
    with pytest.raises(Exception), workbench.trace(level) as trace:  # noqa: B017
        program()
    assert trace.findings == []


def test_an_error_that_the_program_handles_gets_nothing(level):
    with workbench.trace(level) as trace, pytest.raises(RuntimeError):
        torch.ones(3, 4).t().view(-1)
    assert trace.findings == []


def an_ill_defined_loss(is_bad):
    matrix = torch.randn(3, 3, dtype=torch.cfloat, requires_grad=True)
    vectors = torch.linalg.eig(matrix)[1]  # @cause
    (vectors.abs() + vectors.real.flip(0).roll(1) * is_bad).sum().backward()


def a_dtype_that_cannot_be_summed(is_bad):
    narrow = torch.ones(4, requires_grad=True).to(torch.float8_e4m3fn if is_bad else torch.half)
    twice = narrow.repeat(2)  # @cause
    twice.view(2, 4).t().float().flip(0).sum().backward()


def a_table_that_does_not_fit(is_bad):
    table = torch.ones(1, 3, requires_grad=True).exp().expand(2**38 if is_bad else 8, 3)
    rows = F.embedding(torch.tensor([0, 1]), table)  # @cause
    (rows + 1).t().reshape(-1).flip(0).mean().backward()


def a_slice_of_what_does_not_fit(is_bad):
    line = torch.ones(1, requires_grad=True).expand(2**40 if is_bad else 8)
    part = line[:4]  # @cause
    part.flip(0).repeat(2).sum().backward()


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (an_ill_defined_loss, KIND),
        (a_dtype_that_cannot_be_summed, KIND),
        (a_table_that_does_not_fit, "out-of-memory"),
        (a_slice_of_what_does_not_fit, "out-of-memory"),
    ],
)
def test_a_node_that_fails_late_in_a_run_is_told_from_those_that_ran_before_it(step, kind):
    with pytest.raises(RuntimeError), workbench.trace("light") as trace:
        for index in range(45):
            step(index == 44)
    (finding,) = [each for each in trace.findings if each.kind == kind]
    assert_located(finding, kind)
    assert "rerun" not in str(finding) and finding.node.run is None


@torch.library.custom_op("workbench_tests::report_assert", mutates_args=())
def report_assert(x: torch.Tensor) -> torch.Tensor:
    """Stands for whichever call next synchronises with a GPU whose kernel has asserted."""
    raise RuntimeError("CUDA error: device-side assert triggered")


def asserts_late():
    table, ids = torch.ones(4, 2, device="meta"), torch.zeros(3, dtype=torch.long, device="meta")
    rows = F.embedding(ids, table)  # @older
    rows[0].relu()
    torch.ones(4)[torch.tensor([0])]
    rows[ids]  # @newer
    report_assert(torch.ones(1))  # @cause


def test_a_device_assert_names_no_cause(level, monkeypatch):
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    finding = finding_of(asserts_late, level)
    assert (finding.kind, finding.cause, finding.certain) == (KIND, None, False)
    suspects = [item.place.source for item in finding.evidence if item.label == "suspect"]
    assert [source.split("# ")[1] for source in suspects] == ["@newer", "@older"]
    assert "CUDA_LAUNCH_BLOCKING=1" in finding.fix.message


def test_with_blocking_launches_the_first_call_to_fail_is_the_cause(level, monkeypatch):
    monkeypatch.setattr(devices, "_was_blocking_in_time", False)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setattr(devices, "_has_cudas_driver_started", lambda: False)
    monkeypatch.setattr(devices, "was_started", lambda: False)
    assert_located(finding_of(asserts_late, level), KIND)
    assert finding_of(asserts_late, level).cause is None


def test_blocking_that_was_set_after_the_driver_started_is_not_trusted(monkeypatch):
    monkeypatch.setattr(devices, "_was_blocking_in_time", False)
    monkeypatch.setattr(devices, "_has_cudas_driver_started", lambda: True)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert finding_of(asserts_late, "full").cause is None


def test_a_matrix_that_an_earlier_nan_has_spoiled(level):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with pytest.raises(RuntimeError, match="positive-definite"), workbench.trace(level) as trace:
        for _ in range(2):
            factor = torch.linalg.cholesky((weight + 1).diag())
            (factor.sum() + weight.square().sqrt().sum()).backward()
            optimizer.step()
    earlier, failed = trace.findings
    assert (failed.kind, earlier.kind) == (KIND, "nonfinite")
    assert failed.fix.message.startswith("Mend the NaN")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_arguments_of_an_rnn_have_the_names_of_its_overload(kind, is_packed):
    x = torch.ones(3, 2, 4)
    with workbench.trace() as trace:
        kind(4, 5, num_layers=2)(nn.utils.rnn.pack_padded_sequence(x, [3, 2]) if is_packed else x)
    (op,) = [each for each in trace.ops if each.name in ("lstm", "gru", "rnn_tanh")]
    assert (op.argument("num_layers"), len(op.argument("params"))) == (2, 8)
    assert (op.argument("batch_sizes") is not None) == is_packed


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_scaler_refuses_float16_weights(is_mended, level):
    def program():
        frozen, head = nn.Linear(4, 4).half().requires_grad_(False), nn.Linear(4, 1)
        head.to(torch.float32 if is_mended else torch.float16)  # @cause
        optimizer = torch.optim.SGD([*frozen.parameters(), *head.parameters()])
        scaler = torch.GradScaler("cpu", init_scale=4.0)
        with torch.autocast("cpu", torch.float16):
            loss = head(frozen(torch.ones(4))).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)

    if is_mended:
        assert findings_of(program, level) == []
    else:
        assert_located(finding := finding_of(program, level), KIND)
        assert finding.message.endswith("gradients of head.weight and head.bias")


def test_raw_scores_in_place_of_probabilities(level):
    scores, labels = torch.tensor([-2.0, 3.0], requires_grad=True), torch.ones(2)
    finding = finding_of(lambda: F.binary_cross_entropy(scores * 1, labels), level)
    mended = getattr(F, finding.fix.message.split("`")[1])
    assert findings_of(lambda: mended(scores * 1, labels).backward(), level) == []
