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


def by_hand(line):
    update = f"with torch.no_grad():\n for p in net.parameters():\n  {line}  # @cause"
    return loop(build="None", step=update)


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
        by_hand("<<|p.copy_>>(p.data.sub(0.1 * p.grad))"),
        averaging("<<|t.copy_>>(t.lerp(p, 0.5))"),
        averaging("<<|t.copy_>>(t.data.mul(0.5).add(0.5 * p.data))"),
    ],
    "This only rebinds `t`": [
        averaging("<<t = |t.copy_>>(0.5 * p + 0.5 * t)"),
        averaging("<<t = |t.copy_>>(t.clamp(-0.1, 0.1))"),
    ],
    "This only rebinds `p`": [
        by_hand("<<p = |p.copy_>>(p - 0.1 * p.grad)"),
        loop(
            "@torch.no_grad()\ndef clip(p):\n <<p = |p.copy_>>(p.clamp(-0.1, 0.1))  # @cause",
            end="clip(a.weight)",
        ),
    ],
    "Return the result": [
        loop(f"def hook(g):\n {line}g.clamp(-0.01, 0.01)  # @cause\na.weight.register_hook(hook)")
        for line in ("<<|return >>", "<<g = |return >>")
    ],
    "one pair of brackets": [
        forward("h[y[:, 0] > 0<<][:, |, >>0] = 0"),
        forward("h[[0, 1]<<][:, |, >>0] += 1"),
        loop(step="a.weight.grad[[0, 1]]<<.zero_()| = 0>>  # @cause\nopt.step()"),
        loop(end="a.weight.data[a.weight < 0]<<.fill_(0)| = 0>>  # @cause"),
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
        forward("h[0][1] = 0; h[:2].zero_(); h[[0, 1]] += 1; h[h[[0], 0].long()] = 0"),
        forward("z = x[[0, 1]].add_(1); x[[0, 1]].requires_grad_(); x[[0]].sum()"),
        forward("h[torch.tensor(0)][1] = 0; h[torch.tensor(0)].zero_()"),
        forward("keep(h)", "def keep(h):\n h = h.detach().relu()\n kept[:] = [h]"),
        forward("h = part(h, x)", "def part(h, other):\n other = other * 2\n return h"),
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
