"""Each edit of a training loop is applied, and must train as the repaired loop does."""

import pytest
import torch
from checks.programs import HEAD, Runner, applied

SETUP = """\
a, b = nn.Linear(4, 4), nn.Linear(4, 1)
net = nn.Sequential(a, b)
x, y, labels = torch.randn(8, 4), 9 * torch.randn(8, 1), torch.randint(4, (8,))
scaler = torch.amp.GradScaler("cpu")
"""
BUILD = "opt = torch.optim.SGD(net.parameters(), lr=0.01)\n"
TWO = (
    "one = torch.optim.SGD(a.parameters(), lr=0.01)\ntwo = torch.optim.SGD(b.parameters(), lr=0.01)"
)
WORDS = {
    "F": "loss = F.mse_loss(net(x), y)",
    "B": "loss.backward()",
    "S": "opt.step()",
    "Z": "net.zero_grad()",
    "C": "nn.utils.clip_grad_norm_(net.parameters(), 0.1)  # limit",
    "SB": "scaler.scale(loss).backward()",
    "SS": "scaler.step(opt)",
    "U": "scaler.unscale_(opt)",
    "UP": "scaler.update()",
    "CRITIC": "F.mse_loss(b(x), y).backward()",
    "ACTOR": "b(a(x)).mean().backward()",
    "MICRO": "for _ in range(2):",
}


def loop(words, setup=""):
    """A word stands for a line, which each `>` before it indents."""
    lines = [("    " * w.count(">"), w.lstrip(">").replace("~", " ")) for w in words.split()]
    body = "".join(f"    {indent}{WORDS.get(word, word)}\n" for indent, word in lines)
    if "optim" not in setup:
        setup += "\n" + (TWO if "one" in words else BUILD)
    end = "result = [p.detach() for p in net.parameters()]\n"
    return f"{HEAD}{SETUP}{setup}\nfor i in range(8):\n{body}{end}"


def loops(bug, repaired, setup=""):
    return loop(bug, setup), loop(repaired, setup)


def setups(words, template, bug, repaired):
    return loop(words, template.format(bug)), loop(words, template.format(repaired))


def losses(template, bug, repaired, setup=""):
    lines = (template.format(each).replace(" ", "~") for each in (bug, repaired))
    return tuple(loop(f"Z {line} B S", setup) for line in lines)


STACK = f"""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)
        self.layers = {{0}}([])
        for _ in range(2):
            self.layers.append(nn.Linear(4, 4))
        self.more = {{0}}([nn.Linear(4, 4)])
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(self.more[0](x))
net = Net()
{BUILD}"""
LISTS = loop("Z F B S", STACK.format("")), loop("Z F B S", STACK.format("nn.ModuleList"))
GROW = "net[1] = nn.Sequential(b, nn.Linear(1, 1))\n"
SOFT = f"net = nn.Sequential(a, nn.Linear(4, 4){{}})\n{BUILD}"
CLASSIFY = "Z out~=~net(x) loss~=~F.cross_entropy(out,~labels) B S"
REPAIRED = {
    "never cleared": loops("F B S", "Z F B S"),
    "two never cleared": loops("F B one.step() two.step()", "Z F B S"),
    "accumulates": loops("MICRO >F >B S", "Z MICRO >F >B S"),
    "critic never cleared": loops(
        "one.zero_grad() ACTOR one.step() CRITIC two.step()",
        "Z ACTOR one.step() Z CRITIC two.step()",
    ),
    "stray": loops(
        "Z ACTOR one.step() CRITIC two.step()", "Z ACTOR one.step() Z CRITIC two.step()"
    ),
    "cleared too soon": loops("F B Z S", "Z F B S"),
    "cleared too often": loops("MICRO >Z >F >B S", "Z MICRO >F >B S"),
    "step too soon": loops("Z F S B", "Z F B S"),
    "no backward": loops("Z F S", "Z F B S"),
    "no parentheses": loops("Z F loss.backward S", "Z F B S"),
    "clip early": loops("Z F C B S", "Z F B C S"),
    "clip late": loops("Z F B S if~i~<~8: >C", "Z F B C S"),
    "clip early, scaled": loops("Z F C SB SS UP", "Z F SB U C SS UP"),
    "no unscale": loops("Z F SB C SS UP", "Z F SB U C SS UP"),
    "a loss that is not scaled": loops(
        "Z F SB loss~=~b(x).mean() B SS UP", "Z F SB loss~=~b(x).mean() SB SS UP"
    ),
    "late unscale": loops("Z F SB C U SS UP", "Z F SB U C SS UP"),
    "plain step": loops("Z F SB one.step() two.step()", "Z F SB SS UP"),
    "generator": setups(
        "Z F B nn.utils.clip_grad_norm_(held,~0.1) S",
        "held = {}(net.parameters())\nopt = torch.optim.SGD(held, lr=0.01)",
        "",
        "list",
    ),
    "lists": LISTS,
    "added late": setups("Z F B S", "{}", BUILD + GROW, GROW + BUILD),
    "column": losses("loss = F.mse_loss(net(x), {})", "y[:, 0]", "y"),
    "softmax": losses(
        "loss = F.cross_entropy(a(x){}, labels)", ".softmax(1)", "", "b.requires_grad_(False)"
    ),
    "softmax layer": setups(f"{CLASSIFY} net(x).argmax(1)", SOFT, ", nn.Softmax(1)", ""),
    "no log": losses(
        "loss = F.nll_loss(F.{}(a(x), 1), labels)",
        "softmax",
        "log_softmax",
        "b.requires_grad_(False)",
    ),
}
NO_EDIT = {
    "a loss that has not run yet": loop(
        "Z loss=F.mse_loss(net(x),y[:,0]) B S if~i==7: >F.l1_loss(net(x),y[:,0])"
    ),
    "the step may be too frequent": loop("F B S if~i~%~4~==~3: >Z"),
    "a trunk that two losses share": loop(
        "two.zero_grad() F B two.step() a(x).sum().backward() one.step()"
    ),
    "the gradient is read later": loop("MICRO >F >B S if~i~==~7: >a.weight.grad.sum()"),
    "a pass that has not run yet": loop("F B if~i~==~7: >ACTOR S"),
    "two losses, one dropped": loop("Z ACTOR Z F B S"),
    "the probabilities are used": loop(f"{CLASSIFY} out.mean()", SOFT.format(", nn.Softmax(1)")),
    "the target is a column": loop("Z loss~=~(net(x)~+~x[:,~0]~-~y).square().mean() B S"),
    "unscaled out of sight": loop(
        "Z F SB for~o~in~[one]: >scaler.unscale_(o) C scaler.step(one) scaler.step(two) UP"
    ),
}


@pytest.mark.parametrize("name", REPAIRED)
def test_it_trains_as_the_repaired_loop_does(name, tmp_path):
    runner, (bug, repaired) = Runner(tmp_path), REPAIRED[name]
    rewrite = runner.findings(bug, "light")[0].fix.rewrite
    assert "keeps every" not in rewrite.effect
    fixed = applied(bug, rewrite)
    assert runner.findings(fixed, "light") == []
    torch.testing.assert_close(runner.result(fixed), runner.result(repaired))


@pytest.mark.parametrize("name", NO_EDIT)
def test_a_doubtful_edit_is_not_offered(name, tmp_path):
    assert Runner(tmp_path).findings(NO_EDIT[name], "light")[0].fix.rewrite is None
