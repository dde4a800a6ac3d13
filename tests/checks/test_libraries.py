"""What a library does within one call is its own design, unless it touches the user's work."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from support import assert_located, findings_of, leaf, silent_finding_of, train
from torch import nn

import workbench

LIBRARY = """
import torch

def count(y):
    return (y > 0).float().sum()

def add(first, second):
    return first + second

def objective(y):
    return add(y.square().sum(), count(y))

def fit(weight, baseline, steps=3):
    optimizer = torch.optim.SGD([weight, *baseline.parameters()], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (weight * baseline(weight.detach()).detach()).sum().backward()
        optimizer.step()

def search(objective, weight, points, optimizer=None):
    for point in points:
        weight.detach().numpy()[:] = point
        weight.grad = None
        objective(weight).backward()
        if optimizer:
            optimizer.step()

def choose(scorer, x):
    with torch.no_grad():
        return scorer(x).topk(2).indices

def sparse(scorer, layer, x):
    return layer(x).gather(1, choose(scorer, x))

def with_a_fixed_tower(tower, layer, x):
    with torch.no_grad():
        features = tower(x)
    return layer(features).gather(1, features.topk(2).indices)

def slopes(energy, points):
    for point in map(torch.tensor, points):
        torch.autograd.grad(energy(point.requires_grad_()), point)
"""


@pytest.fixture
def library(tmp_path):
    file = tmp_path / "site-packages" / "inference.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    return SimpleNamespace(**runpy.run_path(str(file)))


def test_a_term_that_it_cuts_and_adds(library, level):
    w = leaf()
    assert findings_of(lambda: train(lambda: library.objective(w * 2), [w]), level) == []


def test_a_part_that_it_runs_only_to_choose_indices(library, level):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(8, 4)

    def kinds(loss_of):
        weights = [*first.parameters(), *second.parameters()]
        return [each.kind for each in findings_of(lambda: train(loss_of, weights), level)]

    assert kinds(lambda: library.sparse(first, second, x).sum()) == []
    assert kinds(lambda: library.with_a_fixed_tower(first, second, x).sum()) == ["detached-graph"]
    assert kinds(lambda: second(x).gather(1, library.choose(first, x)).sum()) == ["detached-graph"]


def test_a_term_that_the_user_hands_from_one_call_to_another(library, level):
    w = leaf()

    def loss():
        term = library.count(w * 2)  # @cause
        return library.add(w.square().sum(), term)

    assert_located(silent_finding_of(lambda: train(loss, [w]), level), "detached-graph")


def test_only_a_module_that_it_cuts_off_is_reported(library, level):
    class Loose:
        def __init__(self):
            self.average = leaf()

        def parameters(self):
            return [self.average]

        def __call__(self, x):
            return x - self.average

    assert findings_of(lambda: library.fit(leaf(), Loose()), level) == []
    model = nn.Linear(4, 4)
    assert silent_finding_of(lambda: library.fit(leaf(), model), level).kind == "detached-graph"


def energy(point):
    return point.exp()  # @cause


def test_a_point_that_it_leaves_behind_is_a_note_and_stops_no_strict_run(library, level):
    workbench.configure(strict=True)
    finding = silent_finding_of(lambda: library.slopes(energy, [1.0, 1e3, 2.0, 1e3, 3.0]), level)
    assert_located(finding, "nonfinite")
    assert finding.severity == "note"


@pytest.mark.parametrize("points", [[1.0, 1e3], [1.0, 1e3, 2.0, 1e3]])
def test_a_point_that_it_ends_on_is_an_error(library, level, points):
    finding = findings_of(lambda: library.slopes(energy, points), level)[0]
    assert_located(finding, "nonfinite")
    assert finding.severity == "error"


def test_its_line_search_is_no_spike_unless_it_takes_steps(library, level):
    def program(takes_steps):
        w = leaf()
        optimizer = torch.optim.SGD([w], lr=1e-6) if takes_steps else None
        library.search(lambda w: w.square().sum(), w, [1.0] * 20 + [1e6, 1.0], optimizer)

    assert findings_of(lambda: program(False), level) == []
    assert silent_finding_of(lambda: program(True), level).kind == "exploding-gradient"


def test_the_users_own_call_of_grad_is_an_error_though_it_recovers(level):
    def program():
        for point in map(torch.tensor, [1.0, 1e3, 2.0]):
            torch.autograd.grad(energy(point.requires_grad_()), point)

    assert silent_finding_of(program, level).severity == "error"
