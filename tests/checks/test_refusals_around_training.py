"""Errors whose line to change lies well before them. Each program is `<<bug|its advice>>`."""

import textwrap

import pytest
from checks.programs import HEAD, Runner, choice
from support import assert_located

import workbench

SETUP = """\
import copy
model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 4)
def train(optimizer, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x.to(model[0].weight)).square().mean().backward()
        optimizer.step()
"""
STATE = """
    optimizer = torch.optim.{optimizer}
    train(optimizer)
    model.double()<<|; optimizer.load_state_dict(optimizer.state_dict())>>  # @cause
    train(optimizer)
"""
OPTIMIZERS = [
    "Adam(model.parameters())",
    "AdamW(model.parameters(), foreach=True)",
    "AdamW(model.parameters(), fused=True)",
]
BUGS = {
    **{
        f"old dtype, {each}": ("op-error", STATE.format(optimizer=each)) for each in OPTIMIZERS
    },
    "old dtype, after a load": ("op-error", """
        train(earlier := torch.optim.Adam(model.parameters()))
        model = copy.deepcopy(model)<<|.double()>>
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(earlier.state_dict())
        <<model.double()|>>  # @cause
        train(optimizer)
    """),
    "old shape": ("op-error", """
        train(optimizer := torch.optim.Adam(model.parameters()))
        for p in model[2].parameters():
            p.data = torch.cat([p.data, p.data])<<|; optimizer.state.pop(p)>>  # @cause
        train(optimizer)
    """),
    **{
        f"loaded from parameters of other shapes, {each}": ("op-error", f"""
            train(earlier := torch.optim.Adam(list(model.parameters())[::-1]))
            optimizer = torch.optim.Adam(list(model.parameters())<<|[::-1]>>, foreach={each})
            state = earlier.state_dict()
            state["param_groups"][0]["foreach"] = {each}
            optimizer.load_state_dict(state)  # @cause
            earlier.load_state_dict(copy.deepcopy(earlier.state_dict()))
            train(optimizer)
        """) for each in (False, True)
    },
    "`register_hook` refuses": ("detached-graph", """
        def watch(layer, inputs, output):
            <<|if output.requires_grad: >>output.register_hook(print)
        model[1].register_forward_hook(watch)
        with torch.no_grad():
            model(x)  # @cause
    """),
    "`register_hook` refuses, behind frozen weights": ("detached-graph", """
        model.requires_grad_(False)  # @cause
        model(x<<|.requires_grad_()>>).register_hook(print)
    """),
    "`retain_grad` refuses": ("detached-graph", """
        hidden = model[0](x)<<.detach()|>>  # @cause
        hidden.tanh().retain_grad()
    """),
    "`retain_grad` refuses, with no weight": ("detached-graph", """
        x<<|.requires_grad_()>>.tanh().retain_grad()  # @cause
    """),
    "model.latest has a graph": ("op-error", """
        model.latest = model(x)  # @cause
        <<|model.latest = model.latest.detach()>>
        copy.deepcopy(model)
    """),
    "model.0.weight has a graph": ("op-error", """
        nn.utils<<|.parametrizations>>.weight_norm(model[0])  # @cause
        copy.deepcopy(model)
    """),
    "cannot be sent": ("op-error", """
        from multiprocessing.reduction import ForkingPickler
        features = model(x)  # @cause
        ForkingPickler.dumps(torch.utils.data.TensorDataset(features<<|.detach()>>))
    """),
    "registers none, in a list": ("unapplied-gradient", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = <<list|nn.ModuleList>>([nn.Linear(4, 4), nn.Linear(4, 2)])  # @cause
        net = Net()
        torch.optim.Adam(net.parameters())
    """),
    "registers none, in a part": ("unapplied-gradient", """
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = <<torch.ones(2, requires_grad=True)|nn.Parameter(x[0])>>  # @cause
        model.scale = Scale()
        torch.optim.SGD(params=list(model.scale.parameters()), lr=0.1)
    """),
    "floordiv has no derivative": ("op-error", """
        whole = (hidden := model(x))<<|.detach()>> // 2  # @cause
        (whole + hidden).sum().backward()
    """),
    "unique has no derivative": ("op-error", """
        values = (hidden := model(x))<<|.detach()>>.unique()  # @cause
        (values.sum() + hidden.sum()).backward()
    """),
    "no derivative for `weight`": ("op-error", """
        p, labels = model(x).sigmoid(), torch.ones(8, 2)
        focus = (1 - p) ** 2
        F.binary_cross_entropy(p, labels, focus<<|.detach()>>).backward()  # @cause
    """),
    "a reentrant checkpoint": ("op-error", """
        from torch.utils.checkpoint import checkpoint
        y = checkpoint(model, x.requires_grad_(), use_reentrant=<<True|False>>)  # @cause
        torch.autograd.grad(y.sum(), x)
    """),
    "a hook on `hidden`, among others": ("bad-backward", """
        model[0].weight.register_hook(print)
        hidden = model[0](x)
        hidden.register_hook(lambda grad: <<grad.norm().item()|None>>)  # @cause
        (y := model[1:](hidden)).register_hook(print)
        y.sum().backward()
    """),
    "a hook on model.0.bias": ("bad-backward", """
        model[0].bias.register_hook(lambda grad: grad<<.double()|>>)  # @cause
        model(x).sum().backward()
    """),
    "is frozen": ("unapplied-gradient", """
        for each in model.parameters():
            each.requires_grad = False  # @cause
        <<|model[2].requires_grad_()>>
        torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
    """),
}  # fmt: skip


def source_of(body, number=0):
    return HEAD + SETUP + choice(textwrap.dedent(body), number)


@pytest.mark.parametrize("name", BUGS)
def test_the_line_and_its_advice(tmp_path, name, level):
    runner, (kind, body) = Runner(tmp_path), BUGS[name]
    (finding,) = runner.findings(source_of(body), level)
    assert_located(finding, kind)
    assert name.partition(",")[0] in finding.message
    assert finding.severity == "error"
    with workbench.trace(level) as trace:
        runner.run(source_of(body, 1))
    assert not trace.findings


@pytest.mark.parametrize(
    "body",
    [
        "torch.optim.Adam([])",
        "layer = nn.Tanh()\ntorch.optim.Adam(layer.parameters())",
        "torch.optim.Adam(p for name, p in model.named_parameters() if 'lora' in name)",
    ],
)
def test_an_empty_optimizer_that_no_line_explains_draws_nothing(tmp_path, body, level):
    with pytest.raises(ValueError, match="empty parameter"), workbench.trace(level) as trace:
        Runner(tmp_path).run(source_of(body))
    assert not trace.findings


def test_a_data_set_with_a_graph(tmp_path):
    body = """
        features = torch.utils.data.TensorDataset(model(x)<<|.detach()>>)
        list(torch.utils.data.DataLoader(features, num_workers=1, multiprocessing_context="fork"))
    """
    runner = Runner(tmp_path)
    (finding,) = runner.findings(source_of(body))
    assert "Give the data set a `.detach()`" in finding.fix.message
    runner.run(source_of(body, 1))


@pytest.mark.parametrize(
    "lines", ["model.double(); train(optimizer)", "train(optimizer); model.double().float()"]
)
def test_a_conversion_that_left_the_state_fitting_is_not_blamed(tmp_path, lines, level):
    body = f"""
        optimizer = torch.optim.Adam(model.parameters())
        {lines}
        optimizer.state[model[0].bias]["exp_avg"].resize_(3)
        train(optimizer)
    """
    (finding,) = Runner(tmp_path).findings(source_of(body), level)
    assert "optimizer.step()" in finding.cause.source
