"""Each fix in words for a training loop, on three programs. `<<bug|repair>>` follows it.

The bug must draw the text. The repair must draw nothing, and every weight that may train must move.
"""

import pytest
import torch
from checks.programs import HEAD, Runner, choice

import workbench

LOOP = """{head}
a, b = nn.Linear(4, 4), nn.Linear(4, 1)
net = nn.Sequential(a, nn.Tanh(), b)
x, y, kept = torch.randn(8, 4), torch.randn(8, 1), []
SGD, scaler = torch.optim.SGD, torch.amp.GradScaler("cpu")
{setup}
opt = {build}
{after}
first = {{p: p.detach().clone() for p in net.parameters()}}
for i in range({steps}):
    {before}
    {clear}
    loss = {loss}
    {backward}
    {step}
    {end}
"""
PARTS = {
    "build": "SGD(net.parameters(), lr=0.05)",
    "clear": "net.zero_grad()",
    "loss": "F.mse_loss(net(x), y)",
    "backward": "loss.backward()",
    "step": "opt.step()",
    "steps": 8,
}


def loop(setup="", **parts):
    inside = {name: str(text).replace("\n", "\n    ") for name, text in (PARTS | parts).items()}
    blank = dict.fromkeys(["before", "end"], "")
    outside = {"head": HEAD, "setup": setup, "after": parts.get("after", "")}
    return LOOP.format(**blank | inside | outside)


def model(init, forward):
    return loop(
        "class Net(nn.Module):\n def __init__(self):\n  super().__init__()\n  self.b = b\n"
        f"  {init}\n"
        f" def forward(self, x):\n  return self.b({forward})\nnet = Net()"
    )


def with_a_function(result, gradients, given="gain", first=""):
    return loop(
        "net.gain = gain = nn.Parameter(torch.ones(4))\nclass Own(torch.autograd.Function):\n"
        f" @staticmethod\n def forward(ctx, h, w):\n  {first}\n"
        f"  ctx.both = h.detach(), w.detach()\n  return {result}\n"
        f" @staticmethod\n def backward(ctx, g):\n  h, w = ctx.both\n  return {gradients}",
        loss=f"F.mse_loss(b(Own.apply(a(x), {given})), y)",
    )


def leak(**parts):
    return loop("big, total = torch.ones(100_000), 0\n" + parts.pop("setup", ""), steps=20, **parts)


CLIP = "nn.utils.clip_grad_norm_({}, 0.1)"
ALL = CLIP.format("net.parameters()")
SCALED = {"backward": "scaler.scale(loss).backward()", "end": "scaler.update()"}
LATE = "b.requires_grad_(False)"
FILTERED = "SGD([p for p in net.parameters() <<if p.requires_grad|>>], lr=0.05)"
ADD = "<<|opt.add_param_group({'params': b.parameters()})>>"
SCHEDULE = "s = torch.optim.lr_scheduler."
GATE = "g = nn.Parameter(torch.tensor({}))\nnet.register_parameter('g', g)"
FIT = "F.mse_loss({}, y)"
OTHER = "other = SGD(a.parameters(), lr=0.05)"
SPIKE = "<<1e6|1>> if i == 29 else 1"
TEXTS = {
    "once for each step, before the first": [
        loop(
            clear="<<|net.zero_grad()>>",
            backward=f"for k in range(2):\n <<opt.zero_grad()|>>\n {part}",
        )
        for part in [
            "F.mse_loss(net(x[k::2]), y[k::2]).backward()",
            "(net(x * k) - y).abs().mean().backward()",
            "(loss / 2).backward(retain_graph=True)",
        ]
    ],
    "move `step()` into their loop": [
        loop(
            backward=f"for k in range(2):\n opt.zero_grad()\n {part}.backward()",
            step="<<| >>opt.step()",
        )
        for part in ("F.mse_loss(net(x[k::2]), y[k::2])", "net(x * k).abs().mean()", "net(x).std()")
    ],
    "run the module on it with": [
        loop(
            before=f"w = {weight}\n<<b.weight = w|>>",
            loss="F.mse_loss(<<net(x)|torch.func.functional_call(net, {'2.weight': w}, x)>>, y)",
        )
        for weight in ("F.normalize(b.weight)", "b.weight * 2", "b.weight + a.bias")
    ],
    "Give it to the parameter's `copy_`": [
        loop(end=f"with torch.no_grad(): b.weight<< = |.copy_>>({values})")
        for values in ("b.weight.clamp(-0.2, 0.2)", "F.normalize(b.weight)", "b.weight.data * 0.9")
    ],
    "Clear them after the step": [
        loop(clear="", step=f"<<{call}|>>\nopt.step()", end=f"<<|{call}>>")
        for call in [
            "opt.zero_grad()",
            "net.zero_grad()",
            "for p in net.parameters(): p.grad = None",
        ]
    ],
    "Call `backward()` on the loss": [
        loop(backward="<<|loss.backward()>>"),
        loop(backward="loss.backward<<|()>>", build="torch.optim.Adam(net.parameters())"),
        loop(backward="<<torch.autograd.grad(loss, [*net.parameters()])|loss.backward()>>"),
    ],
    "call this optimizer's `step()`": [
        loop(step="<<|opt.step()>>", clear="opt.zero_grad()"),
        loop(step="opt.step<<|()>>", clear="", end="opt.zero_grad()"),
        loop(OTHER, build="SGD(b.parameters(), lr=0.05)", step="other.step()\n<<|opt.step()>>"),
    ],
    "Check the `lr`": [
        loop(build="SGD(net.parameters(), lr=1 <</|>>/ 20)"),
        loop(after=f"{SCHEDULE}LambdaLR(opt, lambda n: n / 5)", end="<<|s.step()>>"),
        loop(after=f"{SCHEDULE}LambdaLR(opt, lambda n: max(0, <<0|20>> - n) / 20)", end="s.step()"),
    ],
    "Set each one's `.grad` to `None`": [
        loop(
            build="None",
            clear="<<|for p in net.parameters(): p.grad = None>>",
            step=f"for p in net.parameters():\n {update}",
        )
        for update in [
            "p.data -= 0.05 * p.grad",
            "with torch.no_grad(): p.add_(p.grad, alpha=-0.05)",
            "p.data = p.data - 0.05 * p.grad",
        ]
    ],
    "Move the call to between": [
        loop(before=f"<<{ALL}|>>", clear="", step=f"<<|{ALL}>>\nopt.step()\nopt.zero_grad()"),
        loop(step=f"<<|{ALL}>>\nopt.step()\n<<{ALL}|>>"),
        loop(
            step=f"scaler.step(opt)\n<<{ALL}|>>",
            end="scaler.update()",
            backward=f"scaler.scale(loss).backward()\n<<|scaler.unscale_(opt); {ALL}>>",
        ),
    ],
    "A generator, such as": [
        loop(f"held = {held}", build="SGD(held, lr=0.05)", step=f"{CLIP.format(given)}\nopt.step()")
        for held, given in [
            ("<<|list>>(net.parameters())", "held"),
            ("net.parameters()", "<<held|net.parameters()>>"),
            ("<<|list>>(filter(torch.is_tensor, net.parameters()))", "held"),
        ]
    ],
    "Call `scaler.unscale_(optimizer)` just before this": [
        loop(step=f"<<|scaler.unscale_(opt)>>\n{clip}\nscaler.step(opt)", **SCALED)
        for clip in [ALL, "nn.utils.clip_grad_value_(net.parameters(), 1)", CLIP.format("b.weight")]
    ],
    "`unscale_` reaches only what its optimizer holds": [
        loop(setup, build=build, step=f"scaler.unscale_(opt)\n{ALL}\nscaler.step(opt)", **SCALED)
        for setup, build in [
            ("", "SGD(<<b|net>>.parameters(), lr=0.05)"),
            ("<<|a.requires_grad_(False)>>", "SGD(b.parameters(), lr=0.05)"),
            ("", "torch.optim.Adam([a.weight, b.weight<<|, a.bias, b.bias>>])"),
        ]
    ],
    "in place of `optimizer.step()`": [
        loop(step="<<opt.step()|scaler.step(opt); scaler.update()>>", backward=SCALED["backward"]),
        loop(
            OTHER,
            build="SGD(b.parameters(), lr=0.05)",
            step="scaler.step(other)\n<<opt.step()|scaler.step(opt)>>",
            **SCALED,
        ),
        loop(
            build="torch.optim.Adam(net.parameters())",
            backward=SCALED["backward"],
            step="for o in [opt]: <<o.step()|scaler.step(o)>>\n<<|scaler.update()>>",
        ),
    ],
    "as `inputs=`": [
        loop(
            OTHER,
            build="SGD(b.parameters(), lr=0.05)",
            loss=FIT.format("b(x)"),
            step=f"{second}.backward(<<|inputs=[*a.parameters()]>>)\nother.step()\nb(-x).mean().backward()\nopt.step()",
        )
        for second in ["net(x).mean()", "(-b(a(x))).sigmoid().sum()", "F.l1_loss(net(x), -y)"]
    ],
    "Make the layer once": [
        model("<<|self.a = a>>", "<<nn.Linear(4, 4)|self.a>>(x)"),
        model("<<|self.a = nn.LayerNorm(4)>>", "<<nn.LayerNorm(x.shape[1])|self.a>>(x)"),
        model("<<|self.a = nn.PReLU()>>", "<<nn.PReLU()|self.a>>(x)"),
    ],
    "Register them": [
        model("self.a = <<|nn.ModuleList>>([nn.Linear(4, 4)])", "self.a[0](x)"),
        model("self.a = <<|nn.ModuleDict>>({'k': nn.Linear(4, 4)})", "self.a['k'](x)"),
        model("self.a = <<|nn.ParameterList>>([nn.Parameter(torch.randn(4, 4))])", "x @ self.a[0]"),
    ],
    "since it skips what is frozen": [
        loop(LATE, build=FILTERED, before="if i == 2: b.requires_grad_(True)"),
        loop(LATE, build=FILTERED, after="for p in b.parameters(): p.requires_grad = True"),
        loop(
            LATE,
            build="SGD(a.parameters(), lr=0.05)",
            before=f"if i == 2: b.requires_grad_(); {ADD}",
        ),
    ],
    "after they are added to the model": [
        loop(after="net.append(nn.Linear(1, 1))\n<<|opt = SGD(net.parameters(), lr=0.05)>>"),
        loop("net = nn.Sequential(a)", after=f"net.append(b := nn.Linear(4, 1))\n{ADD}"),
        loop(after=f"net[1] = b = nn.PReLU()\n{ADD}"),
    ],
    "Give them to the optimizer too": [
        loop(build="SGD(<<b|net>>.parameters(), lr=0.05)"),
        loop(build="SGD([a.weight, b.weight<<|, a.bias, b.bias>>], lr=0.05)"),
        loop(build="SGD([{'params': a.parameters()}<<|, {'params': b.parameters()}>>], lr=0.05)"),
    ],
    "from the model's final parameters": [
        loop(after="net[2] = nn.Linear(4, 1)\n<<|opt = SGD(net.parameters(), lr=0.05)>>"),
        loop(
            after="<<b.weight = nn.Parameter(x[:1] * 1)|"
            "with torch.no_grad(): b.weight.copy_(x[:1])>>"
        ),
        loop(after="net = nn.Linear(4, 1)\n<<|opt = SGD(net.parameters(), lr=0.05)>>"),
    ],
    "Keep the weights in float32": [
        loop(
            "net<<.bfloat16()|>>\nfor p in net.parameters(): p.data.fill_(0.3)",
            build=f"torch.optim.{optimizer}(net.parameters(), lr=1e-5)",
            loss=FIT.format("torch.autocast('cpu')(net.forward)(x).float()"),
        )
        for optimizer in ["SGD", "Adam", "RMSprop"]
    ],
    "in place of float16": [
        loop(loss=loss, build="torch.optim.Adam(net.parameters(), eps=1e-20)")
        for loss in [
            "net(x).<<half|bfloat16>>().float().square().mean() * 1e-9",
            "(net(x).<<half|float>>() * 1e-4).float().sum() * 1e-5",
            "torch.autocast('cpu', torch.<<float16|bfloat16>>)(net.forward)(x).float().sum() * "
            "1e-9",
        ]
    ],
    "makes its input negative everywhere": [
        loop("b.bias.data.fill_(-5)", loss=FIT.format("F.<<relu|softplus>>(net(x))")),
        loop("net[1] = nn.<<|Leaky>>ReLU()\na.bias.data.fill_(-9)"),
        loop("net[1] = nn.ReLU()\na.weight.data.abs_()\nx = x<< - 50|>>"),
    ],
    "Start the value inside the limits": [
        loop(GATE.format("<<2.0|0.5>>"), loss=FIT.format("net(x) * g.clamp(0, 1)")),
        loop(GATE.format("-1.0"), loss=FIT.format("net(x) + g.<<clamp(min=0)|sigmoid()>>")),
        loop(
            GATE.format("3.0"),
            loss=FIT.format("net(x) * <<F.hardtanh(g)|g>>"),
            end="<<|with torch.no_grad(): g.clamp_(-1, 1)>>",
        ),
    ],
    "Check its `dim`": [
        loop(loss="(net(x).softmax(<<1|0>>) * y).sum()<<| + net(x).mean()>>"),
        loop(
            loss="F.cross_entropy(net(x)<<, torch.zeros(8).long()|.T, torch.zeros(1).long()>>)"
            "<<| + net(x).mean()>>"
        ),
        loop("net[1] = nn.Softmax(1)\nx = x<< * 1e6|>>"),
    ],
    "Start one of them at random": [
        loop(
            "net[1] = nn.Identity()\nnet.requires_grad_(False)\n"
            "for p in (a.weight, b.weight): p.requires_grad_().data.zero_()\n"
            "a.bias.data.zero_()\n<<|nn.init.normal_(a.weight)>>"
        ),
        loop(
            "u, v = nn.Parameter(torch.<<zeros|randn>>(4, 2)), nn.Parameter(torch.zeros(2, 1))\n"
            "net.u, net.v = u, v",
            loss=FIT.format("net(x) + x @ (u @ v)"),
        ),
        loop(
            "e = nn.ParameterList([torch.<<zeros|randn>>(8, 3), torch.zeros(8, 3)])\nnet.append(e)",
            loss="((e[0] * e[1]).sum(1) - y[:, 0]).square().mean() + F.mse_loss(b(a(x)), y)",
        ),
    ],
    "Find where the other factor becomes 0": [
        loop(loss=FIT.format("b(a(x) * (1 <</|>>/ 2))")),
        loop("net[1] = nn.Dropout(<<1.0|0.1>>)"),
        loop(loss=FIT.format("b(a(x) * torch.<<zeros|ones>>(4))")),
    ],
    "A comparison that never holds": [
        loop(loss=FIT.format("b(a(x) * torch.rand(4)<<.long()|>>)")),
        loop(loss=FIT.format("b(a(x) * (x > <<100|0>>))")),
        loop(loss=FIT.format("b(a(x) * (x.sigmoid() <</|>>/ 2))")),
    ],
    "Return a gradient for each argument": [
        with_a_function("h * w", "g * w, <<None|(g * h).sum(0)>>"),
        with_a_function("h + w", "<<None|g>>, g.sum(0)"),
        with_a_function("(h * w).round()", "<<None, None|g * w, (g * h).sum(0)>>"),
    ],
    "spread a list with `*`": [
        loop(
            "class Own(torch.autograd.Function):\n @staticmethod\n"
            " def forward(ctx, first, <<|*>>rest): return first + sum(rest)\n"
            " @staticmethod\n def backward(ctx, g): return g.sum(0), <<None|g, g>>",
            loss=f"F.mse_loss(Own.apply(b.bias, <<|*>>{rest}), y)",
        )
        for rest in [
            "[net(x), net(-x)]",
            "(net(x), net(x).square())",
            "net(x).repeat(1, 2).split(1, 1)",
        ]
    ],
    "Make the layer once, before the loop": [
        loop(
            f"<<|net.c = >>{made}\ndef head(h):\n c = <<{made}|net.c>>\n return c(h)",
            before=before,
            loss=f"F.mse_loss({use}(net(x)), y)",
        )
        for made, before, use in [
            ("nn.Linear(1, 1)", "", "head"),
            ("nn.Linear(1, 1)", "c = <<nn.Linear(1, 1)|net.c>>", "c"),
            ("nn.PReLU()", "", "(lambda h: head(h - 1))"),
        ]
    ],
    "Take the last, `h[-1]`": [
        model(f"self.rnn = nn.{rnn}", f"self.rnn(x.expand(3, 8, 4)){state}[<<{row}|-1>>]")
        for rnn, state, row in [
            ("LSTM(4, 4, 2)", "[1][0]", 0),
            ("GRU(4, 4, 3)", "[1]", 1),
            ("RNN(4, 4, 2, bias=False)", "[1]", "0, :"),
        ]
    ],
    "Take both of the last layer's": [
        model(
            f"self.rnn, self.b = nn.{rnn}, nn.Linear(<<4|8>>, 1)",
            f"(lambda h: <<h[{row}]|torch.cat([h[-2], h[-1]], -1)>>)"
            f"(self.rnn(x.expand(3, 8, 4)){state})",
        )
        for rnn, state, row in [
            ("LSTM(4, 4, bidirectional=True)", "[1][0]", -1),
            ("GRU(4, 4, 2, bidirectional=True)", "[1]", -1),
            ("GRU(4, 4, bidirectional=True)", "[1]", 0),
        ]
    ],
    "as an argument of `apply`": [
        with_a_function("h + w", "g, <<None|g.sum(0)>>", f"<<{wrapped}|gain>>", f"<<w = {taken}|>>")
        for wrapped, taken in [("[gain]", "w[0]"), ("net", "w.gain"), ("None", "gain")]
    ],
    "inputs far from zero saturate": [
        loop("x = x<< * 1e6|>>"),
        loop("net[1] = nn.Sigmoid()\na.bias.data.fill_(<<200|0.1>>)"),
        loop("a.weight.data.normal_(0, <<1e6|0.1>>)"),
    ],
    "Lower the learning rate": [
        loop("net[1] = nn.Identity()", build="SGD(net.parameters(), lr=<<3|0.05>>)"),
        loop("net = b\nx = x<< * 100|>>"),
        loop("net[1] = nn.ReLU()\ny = y<< * 1e3|>>"),
    ],
    "Look for an outlier": [
        loop(
            steps=30,
            before=f"t = torch.full((8, 1), {SPIKE})",
            loss="F.mse_loss(net(x), t.float())",
        ),
        loop(
            "net = b",
            steps=30,
            before=f"t = torch.tensor([[{SPIKE}] * 4]).float()",
            loss="net(t).square().sum()",
        ),
        loop(
            steps=30,
            before=f"t = torch.from_numpy(y.numpy() * ({SPIKE}))",
            loss="F.mse_loss(net(x), t)",
        ),
    ],
    "Bound what it is given": [
        loop(steps=30, before="t = torch.tensor(1e-7 if i == 29 else 1.0)", loss=loss)
        for loss in [
            FIT.format("net(x) / (t<<| + 0.5>>)"),
            FIT.format("net(x) + (b.bias * 0 - 14 * t + 14)<<|.clamp(max=1)>>.exp()"),
            FIT.format("net(x) / ((x * t).std()<<| + 0.5>>)"),
        ]
    ],
    "Initialise it": [
        loop(
            f"torch.use_deterministic_algorithms(True)\n{made}\n"
            "torch.use_deterministic_algorithms(False)",
            **parts,
        )
        for made, parts in [
            ("b.bias = nn.Parameter(torch.<<empty|zeros>>(1))", {}),
            ("a.weight = nn.Parameter(torch.empty(4, 4))\n<<|nn.init.normal_(a.weight)>>", {}),
            ("h = x.new_<<empty|zeros>>(4)", {"loss": FIT.format("net(x + h)")}),
        ]
    ],
    "compute it anew in each step": [
        loop("h = a(x).tanh()", loss=FIT.format("b(<<h|a(x).tanh()>>)")),
        loop("x = nn.Linear(4, 4)(x)<<|.detach()>>"),
        loop(
            GATE.format("0.1") + "\nscale = g.exp()", loss=FIT.format("net(x) * <<scale|g.exp()>>")
        ),
    ],
    "Give the later one another name": [
        loop(backward=f"with torch.no_grad():\n <<loss|checked>> = {other}\nloss.backward()")
        for other in ("F.mse_loss(net(-x), y)", "net(x).abs().mean()", "a.weight.norm() + 1")
    ],
    "leave out its backward call": [
        loop(end=f"with {block}:\n loss = net(-x).mean()\n{indent}<<loss.backward()|pass>>")
        for block, indent in [
            ("torch.no_grad()", " "),
            ("torch.no_grad()", ""),
            ("torch.set_grad_enabled(False)", " "),
        ]
    ],
    "assign it to that one's name": [
        loop(
            "from collections import OrderedDict\n"
            "class Net(nn.Sequential):\n def forward(self, x): return self.head(self.body(x))\n"
            f"net = Net(OrderedDict(body=a, head=b))\n{freeze}\nnet.<<fc|head>> = nn.Linear(4, 1)",
            build=f"SGD({held}.parameters(), lr=0.05)",
        )
        for freeze, held in [
            ("net.requires_grad_(False)", "net"),
            ("net.requires_grad_(False)", "net.<<fc|head>>"),
            ("for p in net.parameters(): p.requires_grad = False", "net"),
        ]
    ],
    "add up the losses and call `backward` once": [
        loop(
            before=f"h, total = x, 0\nfor _ in range(3):\n {turn}",
            loss="total / 3",
        )
        for turn in [
            "total = total + net(x).square().mean()<<; total.backward()|>>",
            "h = a(h).tanh(); <<b(h).square().mean().backward()|total += b(h).square().mean()>>",
            "total += net(x).abs().mean()<<; total.backward()|>>",
        ]
    ],
    "make it inside the loop": [
        loop(made, before=f"<<|{made}>>\n{fill}", loss="out.square().mean()")
        for made, fill in [
            ("out = torch.zeros(2, 1)", "for j in range(2): out[j] = net(x[j])"),
            (
                "out = torch.ones(3)",
                "for j in range(2): out[j + 1] = out[j].clone() * net(x).mean().tanh()",
            ),
            ("out = torch.zeros(8, 2)", "out[:, :1] = net(x)"),
        ]
    ],
    "at the end of each step": [
        loop(
            "bank = torch.ones(9, 1)",
            before="z = net(x)",
            loss="(z @ bank.clone().T).logsumexp(1).mean()",
            end=f"{write}\n<<|bank = bank.detach()>>",
        )
        for write in (
            "bank[:8] = z",
            "bank[1:] = z",
            "bank.index_copy_(0, torch.arange(8), z)",
        )
    ],
    "make the state anew instead": [
        loop(made, before=f"<<|{made}>>\n{grow}", loss="s.square().mean()")
        for made, grow in [
            ("s = x", "for _ in range(2): s = a(s).tanh() + b(s)"),
            ("s = y[:0]", "for r in x.chunk(2): s = torch.cat([s, net(r)])"),
            ("s = y", "for _ in range(2): s = s * net(x).tanh() + 1"),
        ]
    ],
    "It is computed once": [
        loop(
            f"p = x.clone().requires_grad_()\nq = {made}",
            before=f"<<|q = {made}>>\n"
            "g = torch.autograd.grad(net(q).sum(), p, create_graph=True)[0]",
            loss="g.square().mean() + net(x).square().mean()",
        )
        for made in ("p.sin()", "p * p", "p / p.norm()")
    ],
    "`torch.func.functional_call`": [
        loop(
            "import copy\nfrom torch.func import functional_call\n"
            "other = nn.Linear(4, 1, bias=False)",
            before=f"<<{cut}|>>",
            loss=f"(<<other(x)|{right}>> - y).square().mean()",
        )
        for cut, right in [
            (
                "other.weight = nn.Parameter(net(x)[:4].T)",
                "functional_call(other, {'weight': net(x)[:4].T}, x)",
            ),
            (
                "w = net(x)[:4].T\nother.weight = nn.Parameter(w)",
                "functional_call(other, {'weight': net(x)[:4].T}, x)",
            ),
            ("other = copy.deepcopy(net)", "functional_call(net, dict(net.named_parameters()), x)"),
        ]
    ],
    "Start it from 0 in each step": [
        loop("t = 0", before="<<|t = 0>>\nfor r in x: t += net(r).square().sum()", loss="t / 8"),
        loop("loss = 0", before="<<|loss = 0>>", loss="loss + F.mse_loss(net(x), y)"),
        loop(
            "t = 0",
            before="<<|t = 0>>\nfor p in a.parameters(): t = t + p.norm()",
            loss="F.mse_loss(net(x), y) + t",
        ),
    ],
    "after the backward call. If it is a tuple": [
        loop(
            "h = None\nr = nn.GRU(4, 4)\nnet = nn.ModuleList([r, b])",
            before="o, h = r(x, h)",
            loss=FIT.format("b(o)"),
            end="<<|h = h.detach()>>",
        ),
        loop(
            "h = None\nr = nn.LSTM(4, 4)\nnet = nn.ModuleList([r, b])",
            before="o, h = r(x, h)",
            loss=FIT.format("b(o)"),
            end="<<|h = [t.detach() for t in h]>>",
        ),
        loop(
            "h = None\nr = nn.RNN(4, 4)\nnet = nn.ModuleList([r, b])",
            before="o, h = r(x, h)",
            loss=FIT.format("b(o)"),
            backward="loss.backward(retain_graph=True)",
            end="<<|h = h.detach()>>",
        ),
    ],
    "If the second loss should train": [
        loop(
            before="h = a(x).tanh()",
            loss=FIT.format("b(h)"),
            end=f"net.zero_grad()\n{second}.backward()\nopt.step()",
        )
        for second in [
            "b(h<<|.detach()>>).mean()",
            "b(<<h|a(x).tanh()>>).square().mean()",
            "(b(-h<<|.detach()>>) - y).abs().mean()",
        ]
    ],
    "Keep the parts apart in a list": [
        loop(
            OTHER,
            build="SGD(b.parameters(), lr=0.05)",
            before=f"parts = {parts}",
            loss="parts[1]",
            backward="parts[0].backward(retain_graph=True)\nother.step()\nloss.backward()",
        )
        for parts in [
            "<<torch.stack|>>([a(a(x)).square().mean(), F.mse_loss(b(x), y)])",
            "<<torch.cat|>>([a(a(x[0])).norm()[None], b(x[0]).square()])",
            "<<torch.zeros(2)|[0, 0]>>\nparts[0] = a(a(x)).std()\nparts[1] = b(x).square().mean()",
        ]
    ],
    "Keep `.item()` or `.detach()` of it": [
        leak(end="total += (big * b.bias).exp().mean()<<|.item()>>"),
        leak(end="kept.append((big * b.bias).sin().sum()<<|.detach()>>)"),
        leak(end="<<|with torch.no_grad(): >>total = total + (big * b.bias).tanh().mean()"),
    ],
    "Keep a `.clone()` of the view": [
        leak(end=f"kept.append({view}<<|.clone()>>)")
        for view in [
            "(big * i)[:2]",
            "torch.randn(400, 400)[:, 0]",
            "big.cumsum(0).tensor_split([3])[0]",
        ]
    ],
    "Drop the old entries": [
        leak(end="kept.append(big * i)\n<<|del kept[:-2]>>"),
        leak(setup="seen = {}", end="seen[i] = (big + i)<<|.mean().item()>>"),
        leak(
            setup="a.register_forward_hook(lambda m, i, o: "
            "kept.append(o.detach().repeat(99, 99)<<|.sum().item()>>))"
        ),
    ],
    "Keep only its latest part": [
        leak(setup=f"seen = {start}", end=f"seen = {growing}")
        for start, growing in [
            ("big", "torch.cat([seen, big])<<|[-len(big):]>>"),
            ("big[None]", "torch.vstack([seen<<|[-1:]>>, big * i])"),
            ("big[:0]", "torch.cat([seen, big<<|.mean(0, keepdim=True)>>])"),
        ]
    ],
    "or set `.grad` to `None` after use": [
        leak(setup="t = (big * 0.1).requires_grad_()", end=end)
        for end in [
            "t.exp().sum().backward(create_graph=True)\n<<|t.grad = None>>",
            "<<t.sin().exp().sum().backward(|torch.autograd.grad(t.sin().exp().sum(), t, "
            ">>create_graph=True)",
            "(t * t).tanh().mean().backward(inputs=[t], create_graph=True)\n<<|t.grad = None>>",
        ]
    ],
    "`.detach()` what outlives its step": [
        leak(
            loss=f"F.mse_loss(net(x), y) + (big * b.bias).{f}().mean()",
            backward="loss.backward(retain_graph=True)",
            end=end,
        )
        for f, end in [
            ("exp", "kept.append(loss<<|.detach()>>)"),
            ("sin", "total += loss<<|.detach()>>"),
            ("tanh", "kept.append({'loss': loss<<|.detach()>> * 2})"),
        ]
    ],
    "Register the hook once": [
        leak(before=f"handle = {hook}", end="<<|handle.remove()>>")
        for hook in [
            "a.register_forward_hook(lambda *_, t=big * 2: None)",
            "a.weight.register_hook(lambda g, t=big + i: g)",
            "net.register_forward_pre_hook(lambda *_, t=big.clone(): None)",
        ]
    ],
}


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("text", TEXTS)
def test_following_it(text, number, tmp_path):
    runner, program = Runner(tmp_path), TEXTS[text][number]
    level = "full" if "big" in program else "light"
    findings = runner.findings(choice(program, 0), level)
    assert any(text in str(each.fix) for each in findings), [
        f"{each.message}: {each.fix}" for each in findings
    ]
    with workbench.trace(level) as trace:
        trained = runner.run(choice(program, 1))["first"]
    assert trace.findings == []
    assert all(p.isfinite().all() for p in trained)
    assert all(not torch.equal(p, first) for p, first in trained.items() if p.requires_grad)
