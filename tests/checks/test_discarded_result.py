"""`<<bug|repair>>` marks where a fix is followed to the letter. The repair must have an effect."""

import pytest
import torch
from checks.programs import Runner, choice
from checks.test_training_fix_texts import loop, model

import workbench

TARGET = "import copy\ntarget = copy.deepcopy(net).requires_grad_(False)"
PAIRS = "with torch.no_grad():\n for p, t in zip(net.parameters(), target.parameters()):\n  {}"
WITH_TARGET = "F.mse_loss(net(x), y + target(x))"


def forward(line, setup=""):
    return loop(setup, before=f"h = a(x)\n{line}  # @cause", loss="F.mse_loss(b(h), y)")


def averaging(line):
    return loop(TARGET, loss=WITH_TARGET, end=PAIRS.format(f"{line}  # @cause"))


TEXTS = {
    "Otherwise, assign the result": [
        forward("<<|h = >>F.relu(h)"),
        forward("<<|h = >>h.masked_fill(h > 0, 0)"),
        forward("<<|h = >>torch.clamp(h, min=0)"),
        forward("<<|h = >>h * 2"),
        forward("<<|h = >>drop(h)", "drop = nn.Dropout()"),
        loop(backward="<<|loss = >>loss.add(a.weight.norm())  # @cause\nloss.backward()"),
    ],
    "give the result to its `copy_`": [
        loop(end="with torch.no_grad(): <<|a.bias.copy_>>(a.bias.data.clamp(-0.1, 0.1))  # @cause"),
        loop(
            step="with torch.no_grad():\n for p in net.parameters():\n"
            "  <<|p.grad.copy_>>(p.grad.clamp(-0.01, 0.01))  # @cause\nopt.step()"
        ),
        averaging("<<|t.copy_>>(t.lerp(p, 0.5))"),
        averaging("<<|t.copy_>>(t.data.mul(0.5).add(0.5 * p.data))"),
    ],
    "This only rebinds `t`": [
        averaging("<<t = |t.copy_>>(0.5 * p + 0.5 * t)"),
        averaging("<<t = |t.copy_>>(t.clamp(-0.1, 0.1))"),
    ],
    "That dictionary is made anew": [
        loop(
            TARGET,
            loss=WITH_TARGET,
            end="for k, p in net.state_dict().items():\n with torch.no_grad():\n"
            "  target.state_dict()[k]<< = |.copy_>>(p * 0.5)  # @cause",
        )
    ],
    "put brackets around the whole sum": [
        loop(loss=f"<<|(>>F.mse_loss(net(x), y)\n{term}<<|)>>  # @cause")
        for term in ("+ 0.1 * a.weight.norm()", "- a(x).std()", "+ a.weight.norm()")
    ],
    "write `=` in place of `==`": [forward("h[h < 0] <<==|=>> 0")],
}


@pytest.mark.parametrize(
    ("text", "number"), [(text, number) for text in TEXTS for number in range(len(TEXTS[text]))]
)
def test_following_it(text, number, tmp_path, level):
    runner, weights = Runner(tmp_path), []
    for part in (0, 1):
        with workbench.trace(level) as trace:
            weights.append(runner.run(choice(TEXTS[text][number], part))["a"].weight)
        if part == 0:
            (finding,) = trace.findings
            assert finding.kind == "discarded-result" and "@cause" in finding.cause.source
            assert text in str(finding.fix)
    assert trace.findings == []
    assert not torch.equal(*weights)


@pytest.mark.parametrize(
    "program",
    [
        forward("F.relu(h, inplace=True)"),
        forward("act(h)", "act = nn.ReLU(inplace=True)"),
        forward("h.clamp_(min=0)"),
        forward("torch.add(x, 1, out=kept)", "kept = torch.empty(8, 4)"),
        forward("h.sum(); h.cpu(); h.detach(); h.view(-1); h.double()"),
        forward("net(x); net[:2](x)"),
        forward("drop(h)", "drop = nn.Dropout().eval()"),
        forward("if i == 2: h.relu()"),
        forward("_ = h.relu()"),
        forward("kept[:] = [h.detach().relu()]"),
        forward(
            "act(h)",
            "act = nn.ReLU()\nact.register_forward_hook(lambda m, i, o: print(o.shape, o.sum()))",
        ),
        forward("for row in x:\n row = row * 2; kept[:] = [row]"),
        forward("for row in x:\n for _ in range(2):\n  kept[:] = [row]\n  row = row * 2"),
        model("pass", "(lambda h: h.relu())(x)"),
    ],
)
def test_a_result_that_is_used_or_not_wanted(program, tmp_path, level):
    with workbench.trace(level) as trace:
        Runner(tmp_path).run(program)
    assert trace.findings == []


def test_a_line_that_starts_to_run_late_is_found(tmp_path):
    program = loop(steps=60, end="if i >= 40: a.weight.data.clamp(-0.1, 0.1)")
    (finding,) = Runner(tmp_path).findings(program, "light")
    assert finding.kind == "discarded-result"
