"""`value`, `gradient` and `attribution`, against real runs."""

import copy
import gc

import numpy as np
import pytest
import torch
from kernel import running_kernel
from support import Loop, collected, fingerprint, leaf, op_at
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import workbench
from workbench.views.panels.explorer import Explorer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PROGRAMS, program = collected()


@pytest.fixture(autouse=True)
def _small_heap():
    """Each question searches the heap, and these tests ask hundreds."""
    gc.freeze()
    yield
    gc.unfreeze()


class Retaining(TorchFunctionMode):
    """The reference: each result as it was made, and the gradient that came to it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple) else (result,)
        if any(getattr(each, "grad_fn", None) for each in results) and func.__name__ != "__get__":
            tensors = [each for each in results if isinstance(each, torch.Tensor)]
            gradients = [None] * len(tensors)
            for index, each in enumerate(tensors):
                if each.requires_grad:
                    each.register_hook(lambda g, i=index: gradients.__setitem__(i, g))
            self.calls.append((func.__name__, [t.detach().clone() for t in tensors], gradients))
        return result


def assert_exact(build, level, every=1):
    torch.manual_seed(0)
    step = build()
    with Retaining() as real:
        step()
    torch.manual_seed(0)
    step = build()
    with workbench.trace(level) as trace:
        step()
    ops = [op for op in trace.ops if any(each.requires_grad for each in op.outputs)]
    # On older versions of torch, a checkpoint makes an empty leaf for its own use.
    ops = [op for op in ops if not op.is_in_backward and op.name not in ("T", "mT", "empty")]
    assert [op.name for op in ops] == [name for name, *_ in real.calls]
    for op, (_, values, gradients) in list(zip(ops, real.calls, strict=True))[::every]:
        for got, wanted in ((trace.value(op), values), (trace.gradient(op), gradients)):
            got = list(got) if isinstance(got, tuple) else [got]
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=f"{op}")


def classifier():
    layers = [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(0.4)]
    return nn.Sequential(*layers, nn.Linear(6, 3)), torch.randn(8, 4), torch.randint(3, (8,))


@program
def dropout_and_batch_norm():
    model, x, y = classifier()
    return lambda: F.cross_entropy(model(x + torch.randn(8, 4)), y).backward()


@program
def autocast():
    model, x, y = classifier()

    def step():
        with torch.autocast("cpu"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()

    return step


@program
def writes_and_several_outputs():
    w = leaf(4, 6)

    def step():
        h = w * 2
        h += 1
        a, b, _ = h.t().chunk(3)
        top, _ = (a * b).max(1)
        top.mul_(3).exp().backward(torch.tensor([1.0, 2.0]))

    return step


@program
def checkpointing():
    model, x, y = classifier()
    return lambda: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()


@program
def recurrent():
    model, x = nn.LSTM(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    return lambda: (model(x)[0] ** 2).sum().backward()


@pytest.mark.parametrize("build", PROGRAMS)
def test_every_op_is_exact(build, level):
    assert_exact(build, level)


def test_a_real_resnet_and_transformer(routine):
    torchvision, transformers = map(pytest.importorskip, ("torchvision", "transformers"))
    gc.freeze()

    def resnet():
        model, x = torchvision.models.resnet18(num_classes=3), torch.randn(2, 3, 33, 33)
        return lambda: F.cross_entropy(model(x), torch.tensor([0, 2])).backward()

    def gpt2():
        config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)
        model, x = transformers.GPT2LMHeadModel(config), torch.randint(50, (2, 7))
        return lambda: model(x, labels=x).loss.backward()

    assert_exact(resnet, "full", every=17)
    assert_exact(gpt2, "light", every=13)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputed_op_stands_for_its_first_run(level, use_reentrant):
    def region(h):
        for _ in range(2):
            h = (h * 3).tanh()
        return h.sin()

    x = leaf()
    with workbench.trace(level) as trace:
        twice = checkpoint(region, x * 1, use_reentrant=use_reentrant)
        checkpoint(region, twice, use_reentrant=use_reentrant).sum().backward()
    with Retaining() as reference:
        region(region(x * 1)).sum().backward()
    expected = [call for call in reference.calls if call[0] == "tanh"]
    again = [op for op in trace.ops if op.name == "tanh" and op.is_in_backward]
    # The later region is recomputed first.
    for op, (_, values, gradients) in zip(again, expected[2:] + expected[:2], strict=True):
        assert torch.equal(trace.value(op), values[0])
        assert torch.equal(trace.gradient(op), gradients[0])


def test_inside_a_reentrant_checkpoint(level):
    def region(h):
        inner = F.dropout(h @ w.t(), 0.5)  # @inner
        with torch.no_grad():
            mean = inner.mean()
        if inner.requires_grad:
            inner.retain_grad(), kept.append(inner)
        return inner * mean

    w, x, kept = leaf(4, 4), leaf(3, 4), []
    with workbench.trace(level) as trace:
        h = x.tanh()  # @outer
        h.retain_grad()
        checkpoint(region, h, use_reentrant=True).square().sum().backward()
    assert torch.equal(trace.value(op_at(trace, "@inner")), kept[0])
    assert torch.equal(trace.gradient(op_at(trace, "@inner")), kept[0].grad)
    assert torch.equal(trace.gradient(op_at(trace, "@outer")), h.grad)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "manager", [torch.autograd.graph.save_on_cpu, lambda: FlopCounterMode(display=False)]
)
def test_dropout_under_torchs_own_hooks_or_a_dispatch_mode(manager, level):
    x = torch.randn(64, requires_grad=True)
    with workbench.trace(level) as trace:
        with manager():
            y = F.dropout(x.clone(), 0.5).square()
        y.sum().backward()
        first = next(op for op in trace.ops if op.name == "clone")
        assert torch.equal(trace.gradient(first), x.grad)


def test_a_write_through_a_view_gets_the_gradient_of_its_base(level):
    w = leaf(3, 4)
    with workbench.trace(level) as trace:
        h = w * 2  # @before
        h[:, 1:3].mul_(5)  # @write
        h.retain_grad()
        h.square().sum().backward()
    assert torch.equal(trace.value(op_at(trace, "@before")), w * 2)
    assert torch.equal(trace.value(op_at(trace, "@write")), h[:, 1:3])
    assert torch.equal(trace.gradient(op_at(trace, "@write")), h.grad[:, 1:3])


def test_a_view_that_is_written_to_later_still_has_its_gradient(level):
    layer, x = nn.Linear(4, 4), torch.randn(2, 3, 4)
    with workbench.trace(level) as trace:
        out = layer(x)  # @layer
        flat = out.flatten(1)  # @flat
        flat.relu_().exp().sum().backward()
    real = layer(x)
    (wanted,) = torch.autograd.grad(real.relu().exp().sum(), real)
    assert torch.equal(trace.gradient(op_at(trace, "@layer")), wanted)
    assert torch.equal(trace.gradient(op_at(trace, "@flat")), wanted.flatten(1))


def test_a_weight_whose_data_was_replaced(level):
    w = leaf()
    with workbench.trace(level) as trace:
        for _ in range(3):
            w.view(2, 2).exp().sum().backward()
            w.data = w.data - 0.1 * w.grad
    with pytest.warns(RuntimeWarning, match="changed since"):
        value = trace.value([op for op in trace.ops if op.name == "exp"][-1])
    assert torch.equal(value, w.view(2, 2).exp())


def test_passes_add_up_and_second_derivatives_count(level):
    w = leaf()
    with workbench.trace(level) as trace:
        x = torch.randn(4, requires_grad=True)  # @leaf
        h = (w * x).tanh()  # @h
        (slope,) = torch.autograd.grad(h.sum(), x, create_graph=True)  # @slope
        h.retain_grad()
        h.exp()  # @unused
        slope.square().sum().backward(retain_graph=True)
        h.cos().sum().backward()
    assert torch.equal(trace.value(op_at(trace, "@slope")), slope)
    torch.testing.assert_close(trace.gradient(op_at(trace, "@h")), h.grad)
    assert torch.equal(trace.value(op_at(trace, "@leaf")), x)
    assert trace.gradient(op_at(trace, "@unused")) is None


def test_asking_changes_nothing_and_gives_a_copy(level):
    def run(ask):
        torch.manual_seed(0)
        model, x, y = classifier()
        optimizer = torch.optim.Adam(model.parameters())
        with workbench.trace(level) as trace:
            for _ in range(2):
                optimizer.zero_grad()
                out = model(x.view(8, 4))
                (F.cross_entropy(out, y) + model[0].weight.t().norm()).backward()
                count = len(trace.ops)
                for op in trace.ops[-10:-1] if ask else ():
                    with torch.no_grad():
                        results = trace.value(op), trace.gradient(op)
                    for each in (each for each in results if each is not None):
                        assert each.grad_fn is None and not each.requires_grad
                        with torch._C.DisableTorchFunction():
                            each.zero_()
                assert not ask or trace.attribution()
                assert len(trace.ops) == count
                optimizer.step()
        gradients = [each.grad for each in model.parameters()]
        state = [*model.state_dict().values(), *gradients, x, out, torch.get_rng_state()]
        return fingerprint(state), trace.findings

    assert run(ask=True) == run(ask=False)


def test_after_a_failure(level):
    w = leaf()
    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        h = w * 2  # @before
        y = h.exp()  # @broken
        y += 1
        y.square().sum().backward()
    assert torch.equal(trace.value(trace.findings[0].node), h.exp())
    assert torch.equal(trace.gradient(op_at(trace, "@broken")), 2 * y)
    with pytest.warns(RuntimeWarning, match="would have sent"):
        assert torch.equal(trace.gradient(op_at(trace, "@before")), 2 * y * h.exp())

    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        w.sin() @ torch.ones(3)
    assert torch.equal(trace.value(trace.ops[0]), w.sin())
    with pytest.raises(ValueError, match="no backward pass"):
        trace.gradient(trace.ops[0])


@pytest.mark.parametrize("is_recorded", [True, False])
def test_changed_weights_are_used_with_a_warning(level, is_recorded):
    loop = Loop()
    with workbench.trace(level) as trace:
        loop.loss().backward()
        is_recorded and loop.optimizer.step()
    is_recorded or loop.optimizer.step()
    with pytest.warns(RuntimeWarning, match="changed since") as caught:
        assert torch.equal(trace.value(trace.ops[0]), loop.model[0](loop.x))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_step_before_a_weight_was_used_draws_no_warning(level):
    maker, judge, noise = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.SGD(judge.parameters(), lr=0.1)
    with workbench.trace(level) as trace:
        fake = maker(noise)
        judge(fake.detach()).sum().backward()
        optimizer.step()
        score = judge(fake)  # @score
        score.sum().backward()
    assert torch.equal(trace.value(op_at(trace, "@score")), score)


def test_changed_statistics_matter_only_in_eval_mode(level):
    norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    with workbench.trace(level) as trace:
        norm.eval()(x)  # @eval
        norm.train()(x)  # @train
        norm(x)
    trace.value(op_at(trace, "@train"))
    with pytest.warns(RuntimeWarning, match="changed since"):
        trace.value(op_at(trace, "@eval"))


def test_a_write_to_a_batch_is_not_silently_made_twice(level):
    w, x = leaf(), torch.ones(4)
    with workbench.trace(level) as trace:
        x += w
        x.exp()
    with pytest.warns(RuntimeWarning, match="changed since"):
        trace.value(trace.ops[-1])


def test_the_advice_for_a_batch_that_is_gone(level):
    def fit(at_the_end_of_a_step):
        for batch in np.ones((3, 8, 4), "float32"):
            x = torch.from_numpy(batch) / 255
            loop.optimizer.zero_grad()
            loop.model(x).sum().backward()
            loop.optimizer.step()
            at_the_end_of_a_step()

    loop, answers = Loop(), []
    with workbench.trace(level) as trace:
        fit(lambda: None)
        with pytest.raises(ValueError, match=r"is gone\. Ask .* at the end of the step"):
            trace.attribution()
        with pytest.warns(RuntimeWarning, match="changed since"):
            fit(lambda: answers.append([row.module for row in trace.attribution()]))
    assert answers == [["0", "2"]] * 3


@pytest.mark.filterwarnings("error")
def test_a_frozen_weight_under_another_parameter_is_not_said_to_be_left_out(level):
    frozen, adapter, x = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), torch.randn(8, 4)
    with workbench.trace(level) as trace:
        for _ in range(20):  # By then the line's new leaves are no longer each given a row.
            scale = nn.Parameter(frozen.weight.T).norm(dim=1)
            ((frozen(x) + adapter(x)) * scale).sum().backward()
    assert any(row.norm for row in trace.attribution())


def test_refusals(level, tmp_path):
    layer = nn.Linear(2, 2)
    with workbench.trace(level) as trace:
        layer(torch.from_numpy(np.ones((5, 2), "float32"))).sum().backward()
    for ask in (trace.value, trace.gradient):
        with pytest.raises(
            ValueError, match=r"float32 \[5, 2\] tensor `input` that linear at .*gone"
        ):
            ask(trace.ops[0])
    with pytest.raises(ValueError, match="gave no tensor"):
        trace.value(trace.ops[-1])
    with pytest.raises(TypeError, match="not Parameter"):
        trace.value(layer.weight)
    with workbench.trace(level) as other:
        layer.weight.sum()
    with pytest.raises(ValueError, match="not in this trace"):
        other.value(trace.ops[0])
    trace.save(tmp_path / "t.wbtrace")
    loaded = workbench.load(tmp_path / "t.wbtrace")
    for ask in (lambda: loaded.value(loaded.ops[0]), loaded.attribution):
        with pytest.raises(ValueError, match="loaded trace"):
            ask()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        if how == "in place":
            ctx.mark_dirty(x)
        return {"view": x.view_as, "new": x.maximum, "in place": x.copy_}[how](x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


@pytest.mark.parametrize("how", ["view", "new", "in place", "checkpointed"])
def test_a_custom_backward_is_refused_only_where_it_matters(level, how):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(3, 4)
    with workbench.trace(level) as trace:
        h = first(x)  # @before
        if how == "checkpointed":
            turned = checkpoint(lambda h: Reverse.apply(h, "new") * 1, h, use_reentrant=True)
        else:
            turned = Reverse.apply(h * 1, how)  # @own
        out = second(turned + h)  # @after
        turned.retain_grad(), out.retain_grad()
        out.square().sum().backward()
    assert torch.equal(trace.gradient(op_at(trace, "@after")), out.grad)
    if how != "checkpointed":
        (own,) = [op for op in trace.ops if op.name == "Reverse.apply"]
        assert torch.equal(trace.value(own), turned)
        assert how == "in place" or torch.equal(trace.gradient(own), turned.grad)
    with pytest.raises(ValueError, match=r"Reverse\.apply at .* backward of its own"):
        trace.gradient(op_at(trace, "@before"))
    with pytest.warns(RuntimeWarning, match="left out"):
        assert [row.module for row in trace.attribution()] == ["Linear #2"]


@pytest.mark.parametrize("on_the_node", [False, True])
def test_a_hook_is_warned_of_and_never_run(level, on_the_node):
    w, runs = leaf(), []
    with workbench.trace(level) as trace:
        h = w.sin()  # @before
        y = h.exp()
        if on_the_node:
            y.grad_fn.register_prehook(lambda got: runs.append(1) or (got[0] * 2,))
        else:
            y.register_hook(lambda _: runs.append(1) or h.detach())
        y.cos().tanh().sum().backward()
    with pytest.warns(RuntimeWarning, match="hook at .*test_values"):
        trace.gradient(op_at(trace, "@before"))
    with pytest.warns(RuntimeWarning, match="hook at"):
        trace.attribution()
    if not on_the_node:
        trace.gradient(next(op for op in trace.ops if op.name == "tanh"))
    assert runs == [1]


# Attribution.


def table_of(trace):
    rows = trace.attribution()
    return {(row.term.source.split("# @")[-1], row.module): row for row in rows}


def parts(**layers):
    class Parts(nn.ModuleDict):
        def forward(self, name, x):
            return self[name](x)

    return Parts(layers)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_attribution_agrees_with_autograd(level, is_scaled):
    model = parts(trunk=nn.Linear(4, 6), a=nn.Linear(6, 3), b=nn.Linear(6, 1))
    x, y = torch.randn(8, 4), torch.randint(3, (8,))

    def terms_of(model):
        torch.manual_seed(1)
        h = F.dropout(model("trunk", x))
        labels = F.cross_entropy(model("a", h), y)  # @labels
        mixed = (model("b", h) * labels).abs().mean()  # @mixed
        decay = sum(each.square().sum() for each in model.parameters())  # @decay
        return labels, mixed, decay

    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", enabled=is_scaled)
    with workbench.trace(level) as trace:
        labels, mixed, decay = terms_of(model)
        loss = torch.zeros(())
        loss += labels - 0.3 * mixed
        scaler.scale(torch.stack([loss, decay / 50, torch.tensor(1.0)]).sum() / 4).backward()
    table = table_of(trace)
    assert len(table) == 9
    terms = [w * term / 4 for w, term in zip((1, -0.3, 0.02), terms_of(twin), strict=True)]
    for module, layer in twin.items():
        options = {"retain_graph": True, "materialize_grads": True}
        sent = [torch.autograd.grad(term, [*layer.parameters()], **options) for term in terms]
        sent = [torch.cat([each.flatten() for each in own]) for own in sent]
        for name, own in zip(("labels", "mixed", "decay"), sent, strict=True):
            row, cosine = table[name, module], F.cosine_similarity(own, sum(sent) - own, 0)
            assert row.norm == pytest.approx(own.norm().item(), rel=1e-4)
            assert row.cosine == (pytest.approx(cosine.item(), abs=1e-4) if own.any() else None)


@pytest.mark.parametrize("is_detached", [False, True])
def test_an_undetached_baseline(level, is_detached):
    model = parts(actor=nn.Linear(4, 2), critic=nn.Linear(4, 1))
    x, returns = torch.randn(8, 4), torch.randn(8)
    with workbench.trace(level) as trace:
        policy = torch.distributions.Categorical(logits=model("actor", x))
        advantage = returns - model("critic", x).squeeze(1)
        weight = advantage.detach() if is_detached else advantage
        acting = -policy.log_prob(policy.sample()) * weight  # @policy
        judging = advantage.square()  # @value
        (acting + 0.5 * judging).mean().backward()
    table = table_of(trace)
    assert (table["policy", "critic"].norm == 0) == is_detached
    assert table["value", "critic"].norm > 0 == table["value", "actor"].norm


@pytest.mark.parametrize("draw", ["sample", "rsample"])
def test_a_sample_that_should_be_an_rsample(level, draw):
    model, x = parts(encoder=nn.Linear(4, 4), decoder=nn.Linear(2, 4)), torch.randn(8, 4)
    with workbench.trace(level) as trace:
        mean, log_var = model("encoder", x).chunk(2, 1)
        z = getattr(torch.distributions.Normal(mean, (log_var / 2).exp()), draw)()
        error = F.mse_loss(model("decoder", z), x)  # @error
        kl = -0.5 * torch.sum(1 + log_var - mean.pow(2) - log_var.exp())  # @kl
        (error + kl).backward()
    table = table_of(trace)
    assert {term for term, _ in table} == {"error", "kl"}
    assert (table["error", "encoder"].norm == 0) == (draw == "sample")


def test_two_losses_that_fight_through_one_helper_and_one_with_no_graph(level):
    def distance(out, target):
        return F.mse_loss(out, torch.full_like(out, target))

    model, x = parts(**{"<b>": nn.Linear(4, 1)}), torch.ones(8, 4)
    with workbench.trace(level) as trace:
        out = model("<b>", x)
        up = distance(out, 9.0)  # @up
        down = distance(out, -9.0)  # @down
        idle = out.detach().abs().mean()  # @idle
        (up + down + idle).backward()
    table = table_of(trace)
    assert [table[term, "<b>"].cosine for term in ("up", "down")] == pytest.approx([-1, -1])
    assert table["idle", "<b>"].norm == 0
    html = trace.attribution()._repr_html_()
    assert "&lt;b&gt;" in html and "cos -1.00" in html and "rgba(229,72,63" in html
    assert "-1.00" in repr(trace.attribution())


# The panels' answers.


def test_late_in_a_light_run_the_panels_say_which_step_they_show():
    loop = Loop()
    with workbench.trace("light") as trace:
        loop.run(40)
    explorer = Explorer(trace._tracing.recording(), live=trace._tracing.queries())
    start = explorer.answer(["start"])
    assert "in step 40," in start["graphs"][0]["label"]
    node = explorer.answer(["node", start["event"]])
    assert "step 40 was not watched closely" in node["notes"][-1]
    assert "step 34" in node["watched"]["label"]
    assert "gradient in" in str(explorer.answer(["node", node["watched"]["event"]])["rows"])
    assert "steps 32 to 34 of 40" in explorer.answer(["memory", 0])["notes"][0]
    values = explorer.answer(["values", start["event"]])
    assert values["rows"][1]["cells"] == ["gradient", "1", "1", "1", "1", "0%", "0%"]
    assert "today's" in values["notes"][0]
    assert not Explorer(trace._tracing.recording()).answer(["start"])["is_live"]


def test_in_a_notebook_after_a_failed_cell(tmp_path):
    with running_kernel(tmp_path) as kernel:
        kernel.ok("%load_ext workbench\nimport torch, workbench\nworkbench.configure(panels=False)")
        kernel.ok("w = torch.ones(2, requires_grad=True)")
        assert kernel.run("y = w.exp()\ny += 1\ny.sum().backward()").status == "error"
        kernel.ok("t = workbench.last()\nnode = t.findings[0].node")
        assert kernel.ok("t.value(node)").result == "tensor([2.7183, 2.7183])"
        assert kernel.ok("t.gradient(node)").result == "tensor([1., 1.])"
        cell = kernel.ok("w.data.zero_()\nt.value(node)")
        assert cell.result == "tensor([1., 1.])" and "`w` has changed" in cell.printed
