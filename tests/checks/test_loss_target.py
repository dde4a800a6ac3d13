import pytest
import torch
import torch.nn.functional as F
from support import assert_located, both_ways, evidence, findings_of, silent_finding_of, train
from torch import nn

KIND = "loss-input"
X, LABELS = torch.randn(6, 3), (torch.arange(6) % 2).float()
BCE = F.binary_cross_entropy_with_logits


def trained(loss_of, target, steps=4):
    """`loss_of` gets one score for each sample."""

    def program():
        model = nn.Linear(3, 1)
        train(lambda: loss_of(model(X).squeeze(1), target), model.parameters(), steps)
        return model.weight.tolist()

    return program


def with_logits(scores, target):
    return nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))(scores, target)  # @cause


def multilabel(scores, target):
    return F.multilabel_soft_margin_loss(scores[None], target=target[None])  # @cause


def cosine(scores, target):
    pairs = torch.stack([scores, scores.cos()], 1)
    return nn.CosineEmbeddingLoss()(pairs, X[:, :2], target)  # @cause


def hinge(scores, target):
    return F.hinge_embedding_loss(scores.abs(), target)  # @cause


def ranking(scores, target):
    return F.margin_ranking_loss(scores, X[:, 0], target, margin=5)  # @cause


def soft_margin(scores, target):
    return F.soft_margin_loss(scores, target)  # @cause


def one_score(scores, target):
    return nn.CrossEntropyLoss()(scores, target)  # @cause


OF_SIGNS = [cosine, hinge, ranking, soft_margin]
WRONG = [
    *((loss, 255 * LABELS, "target / 255") for loss in (with_logits, multilabel)),
    *((loss, 2 * LABELS - 1, "(target + 1) / 2") for loss in (with_logits, multilabel)),
    *((loss, LABELS, "2 * target - 1") for loss in OF_SIGNS),
    (cosine, LABELS.long(), "2 * target - 1"),
]


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize(("loss_of", "target", "advice"), WRONG)
def test_the_loss_is_named_and_the_advice_ends_it(loss_of, target, advice, level, readings):
    finding = silent_finding_of(trained(loss_of, target), level)
    assert_located(finding, KIND)
    assert f"from {target.min():g} to {target.max():g}" in evidence(finding, "loss").detail
    assert f"`{advice}`" in finding.fix.message
    assert findings_of(trained(loss_of, eval(advice)), level) == []
    untraced, traced = both_ways(trained(loss_of, target), level)
    assert untraced == traced


def test_the_line_that_made_the_target_is_shown():
    def loss_of(scores, target):
        classes = target * 3  # @made
        return with_logits(scores, classes)

    finding = silent_finding_of(trained(loss_of, LABELS))
    assert "@made" in evidence(finding, "target").place.source
    assert "`cross_entropy`" in finding.fix.message


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_batch_that_is_taken_for_the_classes_of_one_sample(level, readings):
    finding = silent_finding_of(trained(one_score, LABELS), level)
    assert_located(finding, KIND)
    assert "these 6 samples" in finding.message
    assert findings_of(trained(BCE, LABELS), level) == []
    assert findings_of(trained(one_score, LABELS / LABELS.sum()), level) == []


def test_one_sample_with_several_classes_draws_nothing():
    model = nn.Linear(3, 6)
    for given in (X[0], X[:1]):

        def loss_of(given=given):
            return F.cross_entropy(model(given).squeeze(), LABELS)

        assert findings_of(lambda: train(loss_of, model.parameters())) == []


IGNORED = torch.tensor([0, 1, 255, 1, 0, -1.0])
KNOWN = ((IGNORED == 0) | (IGNORED == 1)).float()
CORRECT = {
    "smoothed": (BCE, LABELS * 1.2),
    "resized": (BCE, LABELS * 1.15 - 0.07),
    "masked afterwards": (lambda s, t: (BCE(s, t, reduction="none") * KNOWN).sum(), IGNORED),
    "masked by a weight": (lambda s, t: BCE(s, t, KNOWN), IGNORED),
    "selected": (lambda s, t: BCE(s[KNOWN > 0], t[KNOWN > 0]), IGNORED),
    "only logged": (lambda s, t: (BCE(s.detach(), t), s.square().mean())[1], IGNORED),
    "with ties": (ranking, torch.tensor([1, 0, -1, 1, 0, 1.0])),
    "only ones": (ranking, torch.ones(6)),
    "one right answer": (one_score, torch.eye(6)[2]),
    "a class number": (one_score, torch.tensor(4)),
}


@pytest.mark.parametrize("name", CORRECT)
def test_what_is_in_range_or_masked_draws_nothing(name, readings):
    assert findings_of(trained(*CORRECT[name])) == []


def test_zeros_are_ties_if_a_later_batch_has_the_other_sign():
    batches = iter([LABELS] * 5 + [-LABELS] + [LABELS] * 5)
    assert findings_of(trained(lambda s, _: ranking(s, next(batches)), None, 11)) == []


def swapped(scores, target):
    return F.binary_cross_entropy(target, scores.sigmoid())  # @cause


def test_the_arguments_of_binary_cross_entropy_the_wrong_way_round():
    assert_located(silent_finding_of(trained(swapped, LABELS * 0.8 + 0.1)), KIND)
    findings = findings_of(trained(swapped, LABELS, steps=1))
    assert {each.kind for each in findings} == {"nonfinite", KIND}
    assert all("swap the two" in each.fix.message for each in findings)


def test_a_reverse_cross_entropy_draws_nothing():
    assert findings_of(trained(lambda s, t: swapped(s, t.clamp(1e-4, 1 - 1e-4)), LABELS)) == []
    assert findings_of(trained(lambda s, _: swapped(s, X[:, 0].sigmoid()), None)) == []
