"""Each fix for shapes that do not fit. `<<bug|repair>>` marks where it is followed to the letter.

The repair must run, and keep its samples apart: each one's loss depends on that sample alone.
"""

import pytest
import torch
from checks.programs import HEAD, Runner, choice

START = (
    HEAD + "images = torch.randn(6, 3, 7, 5, requires_grad=True)\nlabels = torch.arange(6) % 2\n"
)
SEQUENCES = "images.flatten(2)"
EACH = "y = F.cross_entropy({}, {}, reduction='none')"
BCE = "y = F.binary_cross_entropy_with_logits({}, {}, reduction='none')"
SCORE = "nn.Linear(105, 1)({}.flatten(1))"


def batches(body, before="", sizes="[4, 2]"):
    """`y` gets the rows of all of them."""
    loop = f"for x in images.split({sizes}):\n {body}\n rows += y"
    return f"{before}\nrows = []\n{loop}\ny = torch.stack(rows)"


TEXTS = {
    "Give it `input.flatten(1)`": [
        "y = nn.Sequential(nn.Conv2d(3, 2, 3), <<|nn.Flatten(), >>nn.Linear(30, 2))(images)",
        f"y = F.linear({SEQUENCES}<<|.flatten(1)>>, torch.ones(2, 105))",
    ],
    "give it `input.movedim(1, -1)`": [
        "y = nn.Linear(3, 2)(images<<|.movedim(1, -1)>>)",
        f"y = nn.Linear(3, 2)({SEQUENCES}<<|.movedim(1, -1)>>)",
    ],
    "give it `input.T`": ["y = nn.Linear(105, 2)(images.flatten(1).T<<|.T>>)"],
    "give it `input.unsqueeze(1)`": [
        "y = nn.Linear(1, 2)(images[:, 0, 0, 0]<<|.unsqueeze(1)>>)",
        "y = nn.Conv2d(1, 2, 3)(images[:, 0]<<|.unsqueeze(1)>>)",
        "y = nn.Conv1d(1, 2, 3)(images.flatten(1)<<|.unsqueeze(1)>>)",
    ],
    "`in_features=105`": [
        "y = nn.Linear(<<100|105>>, 2)(images.flatten(1))",
        "y = nn.Linear(<<100|105>>, 2)(images<<|.flatten(1)>>)",
        "y = nn.Linear(<<100|105>>, 2)(images<<.view(-1, 100)|.flatten(1)>>)",
        "h = images<<.reshape(-1, 21)|.flatten(1)>>  # @cause\n"
        + EACH.format("nn.Linear(<<21|105>>, 2)(h).relu()", "labels"),
    ],
    "`input.movedim(-1, 1)`": [
        "y = nn.Conv2d(5, 2, 3)(images<<|.movedim(-1, 1)>>)",
        "y = nn.ConvTranspose2d(5, 2, 3)(images<<|.movedim(-1, 1)>>)",
        f"y = nn.Conv1d(35, 7, 1, groups=7)({SEQUENCES}<<|.movedim(-1, 1)>>)",
        f"y = nn.BatchNorm1d(35).eval()({SEQUENCES}<<|.movedim(-1, 1)>>)",
        EACH.format(f"{SEQUENCES}<<|.movedim(-1, 1)>>", "labels[:, None].expand(6, 3)"),
    ],
    "`in_channels=3`": ["y = nn.Conv2d(<<1|3>>, 2, 3)(images)"],
    "`num_features=3`": ["y = nn.BatchNorm2d(<<4|3>>).eval()(images)"],
    "`.flatten(1)` in its place": [
        batches(
            "h = x<<.view(5, -1)|.flatten(1)>>  # @cause\n y = f(h)", "f = nn.Linear(105, 2)", 5
        ),
        "h = images.flatten(<<|1>>)  # @cause\ny = nn.Linear(105, 2)(h.tanh())",
    ],
    "Take one position": [
        f"h = {SEQUENCES}<<.reshape(-1, 35)|{way}>>  # @cause\n" + EACH.format("h * 2", "labels")
        for way in ("[:, -1]", ".mean(1)")
    ],
    "pass `target.flatten()`": [
        EACH.format("images.view(-1, 35)", "labels[:, None].expand(6, 3)<<|.flatten()>>")
        + ".view(6, 3)"
    ],
    "Pass `target.squeeze(1)`": [
        EACH.format("images", "torch.ones(6, 1, 7, 5).long()<<|.squeeze(1)>>"),
        EACH.format("images.flatten(1)", "labels[:, None]<<|.squeeze(1)>>"),
    ],
    "pass `input.squeeze(-1)`": [
        BCE.format(SCORE.format("images") + "<<|.squeeze(-1)>>", "labels.float()")
    ],
    "pass `target.squeeze(-1)`": [
        BCE.format("images[:, 0, 0, 0]", "torch.ones(6, 1)<<|.squeeze(-1)>>")
    ],
    "Write `.squeeze(1)`": [
        batches(
            f"h = {SCORE.format('x')}.squeeze(<<|1>>)  # @cause\n "
            + BCE.format("h", "torch.ones(len(x))"),
            sizes=5,
        )
    ],
    "from that batch's `len`": [
        batches(
            BCE.format(SCORE.format("x"), "<<real|torch.ones(len(x), 1)>>"),
            "real = torch.ones(4, 1)",
        ),
        batches("y = x + torch.randn(<<4|len(x)>>, 3, 7, 5) * 0.1"),
        batches("y = torch.cat([x, x.new_zeros(<<4|len(x)>>, 3, 7, 5)], 1)"),
    ],
    "call `.eval()` on the model": [
        batches("y = norm(x.flatten(1))", "norm = nn.BatchNorm1d(105)<<|.eval()>>", 5)
    ],
    "Pass no state": [
        batches(
            "y = rnn(x.flatten(2)<<, h|>>)[0]",
            f"rnn, h = nn.{kind}(35, 2, batch_first=True), {state}",
        )
        for kind, state in [("GRU", "torch.zeros(1, 4, 2)"), ("LSTM", "[torch.zeros(1, 4, 2)] * 2")]
    ],
    "build the RNN with `batch_first=True`": [
        f"y = nn.GRU(35, 2<<|, batch_first=True>>)({SEQUENCES}, torch.zeros(1, 6, 2))[0]"
    ],
    "The state has the shape [2, 6, 4]": [
        f"rnn = nn.GRU(35, 4, batch_first=True, {more})\n"
        f"y = rnn({SEQUENCES}, torch.zeros(<<{wrong}|2, 6, 4>>))[0]"
        for more, wrong in [("bidirectional=True", "1, 6, 4"), ("num_layers=2", "6, 2, 4")]
    ],
    "the output alone": [
        f"y = nn.Linear(2, 2)(nn.{kind}(35, 2, batch_first=True)({SEQUENCES})<<|[0]>>)"
        for kind in ("LSTM", "GRU")
    ],
    "at least 12 rows": [
        "y = images[:, 0, 0] * nn.Embedding(<<11|12>>, 5)(labels * 11)",
    ],
}


@pytest.mark.parametrize(
    ("text", "number"), [(text, number) for text in TEXTS for number in range(len(TEXTS[text]))]
)
def test_following_it(text, number, tmp_path, level):
    runner, program = Runner(tmp_path), START + TEXTS[text][number]
    (finding,) = runner.findings(choice(program, 0), level)
    assert finding.kind == "op-error" and text in str(finding.fix), finding
    assert ("@cause" in finding.cause.source) == ("@cause" in program), finding
    repaired = runner.run(choice(program, 1))
    (gradient,) = torch.autograd.grad(repaired["y"][2].sum(), repaired["images"])
    assert gradient.flatten(1).any(1).tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize(
    ("program", "harmful"),
    [
        ("f = nn.Linear(5, 2)\nf(images)\nf(images[0, 0, :, :4])", "in_features"),
        ("nn.Conv2d(3, 2, 3)(images[:, 0])", "in_channels"),
        ("nn.TransformerEncoderLayer(4, 2).linear1(images[0, 0])", "in_features"),
        ("F.cross_entropy(images[:, 0, 0, :1], labels.float())", "squeeze"),
        ("F.cross_entropy(images.view(18, 1, 7, 5).mean((1, 2)), labels)", "flatten"),
    ],
)
def test_advice_that_would_end_the_error_and_do_harm(program, harmful, tmp_path):
    (finding,) = Runner(tmp_path).findings(START + program)
    assert harmful not in str(finding.fix), finding


def test_a_call_that_failed_before_has_not_run(tmp_path):
    program = (
        "f = nn.Linear(4, 2)\ntry: f(images[0, 0])\nexcept RuntimeError: pass\nf(images[0, 0])"
    )
    (finding,) = Runner(tmp_path).findings(START + program)
    assert "`in_features=5`" in str(finding.fix)
