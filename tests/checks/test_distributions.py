import inspect

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, evidence, finding_of, findings_of, silent_finding_of, train
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Normal, OneHotCategorical

import workbench

X, ACTIONS = torch.linspace(-2, 2, 24).view(6, 4), torch.arange(6) % 3


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """Importing some parts of torch turns that off for good."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def trained(loss_of, bias=0.0):
    """`loss_of` gets three raw scores for each sample."""

    def program():
        layer = nn.Linear(4, 3)
        nn.init.eye_(layer.weight), nn.init.constant_(layer.bias, bias)
        train(lambda: loss_of(layer(X)).mean(), layer.parameters(), 3)

    return program


# The words of the advice, the call that made it, the program, and the program as advised.
REFUSED = {
    "a raw scale": (
        "softplus(x) + 1e-6",
        "linear",
        lambda z: Normal(z[:, 0], z[:, 1]).log_prob(X[:, 0]),  # @cause
        lambda z: Normal(z[:, 0], F.softplus(z[:, 1]) + 1e-6).log_prob(X[:, 0]),
    ),
    "a scale that underflows": (
        "`exp` has come to 0",
        "exp",
        lambda z: Normal(z, (z - 200).exp()).rsample(),  # @cause
        lambda z: Normal(z, (z - 200).exp() + 1e-6).rsample(),
    ),
    "a second concentration": (
        "softplus(x) + 1e-6",
        None,
        lambda z: Beta(z.exp(), z).rsample(),  # @cause
        lambda z: Beta(z.exp(), F.softplus(z) + 1e-6).rsample(),
    ),
    "scores for probabilities": (
        "`logits=`",
        "mul",
        lambda z: Categorical(z * torch.tensor([1, -1, 1])).log_prob(ACTIONS),  # @cause
        lambda z: Categorical(logits=z * torch.tensor([1, -1, 1])).log_prob(ACTIONS),
    ),
    "scores for a probability": (
        "`logits=`",
        "linear",
        lambda z: Bernoulli(z).log_prob(torch.ones(3)),  # @cause
        lambda z: Bernoulli(logits=z).log_prob(torch.ones(3)),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_parameter_out_of_its_range(name, level):
    words, maker, wrong, repaired = REFUSED[name]
    finding = finding_of(trained(wrong), level)
    assert_located(finding, "op-error")
    assert words in finding.fix.message
    if maker:
        assert evidence(finding, "made").detail.startswith(maker)
    assert findings_of(trained(repaired), level) == []


def test_a_value_outside_the_support(level):
    def loss_of(z):
        actions = ACTIONS + 1  # @made
        return Categorical(logits=z).log_prob(actions)  # @cause

    finding = finding_of(trained(loss_of), level)
    assert_located(finding, "op-error")
    assert "`value`" in finding.message and "@made" in evidence(finding, "made").place.source


def test_the_finding_has_none_of_the_values():
    finding = finding_of(lambda: Normal(torch.tensor(1234.5), torch.tensor(-6789.0)), "full")
    assert "Normal" in finding.message
    assert "1234" not in finding.message and "6789" not in finding.message


def ctc(dim):
    def loss_of(z):
        scores = z.repeat(4, 1).view(12, 2, 3).log_softmax(dim)
        return F.ctc_loss(scores, torch.tensor([[1, 2], [2, 1]]), (12, 12), (2, 2))  # @cause

    return loss_of


MISTAKEN = {
    "given log-probabilities": (
        lambda z: Categorical(z.log_softmax(1)).log_prob(ACTIONS),  # @cause
        lambda z: Categorical(logits=z.log_softmax(1)).log_prob(ACTIONS),
    ),
    "given logits": (
        lambda z: OneHotCategorical(z).log_prob(F.one_hot(ACTIONS)),  # @cause
        lambda z: OneHotCategorical(logits=z).log_prob(F.one_hot(ACTIONS)),
    ),
    "Categorical has 3 classes": (
        lambda z: Categorical(z.softmax(0)).log_prob(ACTIONS),  # @cause
        lambda z: Categorical(z.softmax(1)).log_prob(ACTIONS),
    ),
    "ctc_loss has 3 classes": (ctc(1), ctc(2)),
    "gumbel_softmax takes logits": (
        lambda z: F.gumbel_softmax(z.softmax(1)) * X[:, :3],  # @cause
        lambda z: F.gumbel_softmax(z) * X[:, :3],
    ),
}


@pytest.mark.parametrize("words", MISTAKEN)
def test_the_wrong_sort_of_values_that_raises_nothing(words, level):
    wrong, repaired = MISTAKEN[words]
    finding = silent_finding_of(trained(wrong, bias=9), level)
    assert_located(finding, "loss-input")
    assert words in finding.message and finding.fix.rewrite is None
    assert findings_of(trained(repaired, bias=9), level) == []


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda z: Categorical(z.relu()).log_prob(ACTIONS),
        lambda z: Categorical(z.exp()).log_prob(ACTIONS),
        lambda z: Categorical(z.sigmoid()).log_prob(ACTIONS),
        lambda z: Categorical(z.softmax(0).t()).log_prob(ACTIONS[:3]),
        lambda z: Categorical(logits=z).entropy(),
        lambda z: Categorical(z.softmax(1)).entropy(),
    ],
)
def test_weights_that_a_distribution_normalises_draw_nothing(loss_of, level):
    assert findings_of(trained(loss_of, bias=9), level) == []


def every_distribution(z):
    """Each way to build one from tensors that have a graph."""
    positive, square = z.exp(), (z.t() @ z + torch.eye(3))
    shares = z.softmax(1)
    by_name = {
        **dict.fromkeys(("scale", "rate", "concentration", "alpha", "df1", "df2"), positive),
        **dict.fromkeys(("concentration0", "concentration1", "df", "cov_diag"), positive + 3),
        "loc": z,
        "low": z,
        "high": z + 1,
        "temperature": torch.tensor(0.5),
        "total_count": 4,
        "cov_factor": z[..., None],
        "covariance_matrix": square,
    }
    for name in torch.distributions.__all__:
        kind = getattr(torch.distributions, name)
        if not (isinstance(kind, type) and issubclass(kind, torch.distributions.Distribution)):
            continue
        names = inspect.signature(kind).parameters
        given = {key: by_name[key] for key in names if key in by_name}
        ways = [{"probs": shares}, {"logits": z}] if "logits" in names else [{}] * bool(given)
        for way in ways if name not in ("Wishart", "LKJCholesky", "GeneralizedPareto") else ():
            yield f"{name} {list(way)}", lambda k=kind, g=given | way: k(**g)


def test_no_call_of_a_distribution_that_the_loss_needs_goes_unrecorded(level):
    """Its checks of arguments are left out of the record, and some fill a cache."""
    unrecorded, count = [], 0
    with workbench.trace(level) as trace:
        z = X[:, :3].clone().requires_grad_()
        for name, build in every_distribution(z / 2):
            distribution = build()
            distribution.log_prob(distribution.sample()).sum().backward(retain_graph=True)
            lacking = [node for node in trace.nodes if node.op is None and not node.is_leaf]
            unrecorded += [name] * (len(lacking) > count)
            count = len(lacking)
    assert unrecorded == [] and len(trace.nodes) > 400
