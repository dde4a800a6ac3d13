"""Each fix in words, on a few programs. `<<bug|repair>>` marks where it is followed to the letter.

The bug must draw the text. The repair must draw nothing, and give `w` the gradient that finite
differences give, or else the one that the program calls `meant`.
"""

from functools import partial

import pytest
import torch
from checks.programs import HEAD, Runner, choice

START = f"""{HEAD}from torch.autograd import Function, grad
from torch.utils.checkpoint import checkpoint
w = (torch.rand(3, 3).double() + 0.5 + {{}} * torch.randn(3, 3).double()).requires_grad_()
x, eye, labels = torch.randn(3, 3).double(), torch.eye(3).double(), torch.arange(3)
"""
END = "\nloss = y.sum()\nloss.backward()"


def function(forward, backward, use="w", arguments="a"):
    backward = f"def backward(ctx, g): {backward}" if backward else "def other(): pass"
    return (
        f"class Own(Function):\n @staticmethod\n def forward(ctx, {arguments}): {forward}\n"
        f" @staticmethod\n {backward}\ny = Own.apply({use})"
    )


def region(body, before=""):
    return f"{before}\ndef f(a, *b):\n {body}\ny = checkpoint(f, w<<|, b>>, use_reentrant=False)"


SAVE = "ctx.save_for_backward(a); return"
SECOND = "\ny = grad(y.square().sum(), w, create_graph=True)[0].square()"
NONFINITE = {
    "Stay in logs": [
        "y = <<(900 * w).exp().sum(1).log()|(900 * w).logsumexp(1)>>",
        "y = <<(1 + (900 * w).exp()).log()|F.softplus(900 * w)>>",
        "e = (w + 900<<| - (w + 900).max()>>).exp()\ny = e / e.sum() * x",
    ],
    "use `log_softmax` or `logsigmoid`": [
        "y = (9000 * w).<<softmax(1).log()|log_softmax(1)>>",
        "y = <<torch.sigmoid(-900 * w).log()|F.logsigmoid(-900 * w)>>",
        "y = (w * eye)<<|.clamp(min=1e-12)>>.log2()",
    ],
    "Keep its input above -1": ["y = (-w)<<|.clamp(min=-1 + 1e-6)>>.log1p()"],
    "Keep its input above 1": ["y = w<<|.clamp(min=1 + 1e-6)>>.acosh()"],
    "Pass `eps=1e-6`": ["y = torch.logit(w / 2 * eye<<|, eps=1e-6>>)"],
    "the rate itself": [
        "y = F.poisson_nll_loss(<<w - 1|F.softplus(w - 1)>>, eye, log_input=False)",
        "y = F.poisson_nll_loss(w * <<900|9>>, eye)",
    ],
    "`eps` rounds to 0": [
        "y = w + 0 * F.normalize((w * labels[:, None]).half()<<|.float()>>).sum()",
        "h = (w * labels[:, None]).half()<<|.float()>>\ny = w + 0 * F.cosine_similarity(h, h)",
    ],
    "strictly inside the distribution's support": [
        "y = torch.distributions.Beta(w + 1, w + 1).log_prob(eye<<|.clamp(1e-6, 1 - 1e-6)>>)",
        "y = torch.distributions.Gamma(w + 1, w).log_prob(eye<<|.clamp(min=1e-6)>>)",
    ],
    "Keep its input above 0": [
        "y = (w * eye)<<|.clamp(min=1e-12)>>.lgamma()",
        "y = (w - 1)<<|.clamp(min=1e-12)>>.sqrt()",
        "y = ((w * eye).square()<<| + 1e-6>>).rsqrt() * w",
        "y = torch.where(eye > 0, (w * eye)<<|.clamp(min=1e-12)>> ** 0.3, 0)",
    ],
    "would round the guard away": [
        f"h = (w * eye / w.diag()).to(torch.{dtype})<<|.float().{guard}>>\ny = w + 0 * {call}"
        for dtype, guard, call in [
            ("half", "clamp(min=1e-12)", "h.log()"),
            ("half", "add(1e-12)", "(h / h)"),
            ("bfloat16", "clamp(-1 + 1e-6, 1 - 1e-6)", "h.atanh()"),
        ]
    ],
    "Keep the divisor away from 0": [
        "y = w.remainder(eye * 9<<| + 2>>)",
        "h = w.exp()\nh.register_hook(lambda g: g / <<0|1>>)\ny = h * 2",
        "y = w / (eye<<| + 1e-3>>)",
        "y = (w * eye<<| + 1e-3>>).reciprocal()",
        "y = torch.where(eye > 0, x / (w * eye<<| + 1e-3>>), 0)",
    ],
    "Clamp its input just inside": [
        "y = w<<|.clamp(-1 + 1e-6, 1 - 1e-6)>>.erfinv()",
        "y = w<<|.clamp(-1 + 1e-6, 1 - 1e-6)>>.acos()",
        "y = (w / w.max())<<|.clamp(-1 + 1e-6, 1 - 1e-6)>>.asin()",
        "y = torch.atanh((-w)<<|.clamp(-1 + 1e-6, 1 - 1e-6)>>)",
    ],
    "two or more elements": [
        "y = w + <<w[:1].std(0)|(w[:1].var(0, correction=0) + 1e-6).sqrt()>>",
        "y = w * w[0, :1].var(<<|correction=0>>) + w",
        "h = w[w == w.max()]\ny = w + <<torch.std(h)|(h.var(correction=0) + 1e-6).sqrt()>>",
    ],
    "away from the origin": [
        "y = torch.hypot(w * eye<<| + 1e-3>>, x * eye)",
        "y = torch.hypot(*(w[:2] - w[0]<<| + 1e-3>>)[[0, 0]]) + w",
        "h = (w * eye<<| + 1e-3>>).hypot(w * eye)\ny = torch.where(eye > 0, h, 0)",
    ],
    "something to average": [
        "y = F.mse_loss(w[w > <<9|0>>], x[w > <<9|0>>])",
        "y = F.binary_cross_entropy_with_logits(w[: <<0|1>>], eye[: <<0|1>>])",
        "h = w[w > 9]\ny = w + <<h.mean()|(h.mean() if len(h) else 0)>>",
        "y = F.cross_entropy(w, torch.tensor([-100, -100, <<-100|1>>]))",
        "y = F.nll_loss(w.log_softmax(1), labels * <<0|1>>, ignore_index=0)",
    ],
    "pass `zero_infinity=True`": [
        f"p = w.log_softmax(1)[:, None].expand(3, 2, 3)\nk = torch.tensor([{labels}, [1, 2, 1]])\n"
        f"y = F.ctc_loss(p, k, {frames}, [3, 2]<<|, zero_infinity=True>>)"
        for labels, frames in (([1, 1, 2], [3, 3]), ([2, 2, 2], [3, 2]), ([1, 2, 1], [2, 3]))
    ],
    "Keep the matrix": [
        "y = torch.linalg.eigh(eye * w[0, 0]<<| + 0.01 * labels.diag()>>)[1].exp() * w",
        "h = (w * (labels > 0)).mT\ny = (h @ h.mT<<| + 0.01 * eye>>).logdet()",
        "y = torch.linalg.svd(eye * w.sum()<<| + 0.01 * labels.diag()>>)[0].exp() * w",
    ],
    "past the range of the new dtype": [
        "y = (w * 1e5).<<half|bfloat16>>().double()\nmeant = 1e5",
        "y = (w + 1e5).to(torch.<<float16|bfloat16>>)\nmeant = 1",
        "y = ((w + 1e40)<<| / 1e10>>).type(torch.float32)\nmeant = 1e-10",
    ],
    "at least one unmasked entry": [
        "y = (w + torch.where(labels[:, None] > <<1|2>>, -torch.inf, 0)).logsumexp(1).exp()",
        "y = w.masked_fill(labels[:, None] > <<1|2>>, -torch.inf).softmax(1) * x",
        "low = <<-torch.inf|torch.finfo(w.dtype).min>>\n"
        "y = w.masked_fill(labels[:, None] > 1, low).softmax(1) * x",
        "y = F.cross_entropy(w.masked_fill(eye <<>|==>> 0, -torch.inf) + 0, labels) + w",
    ],
    "Drop or replace the bad values": [
        "y = w * torch.tensor([1, float('nan'), 2])<<|.nan_to_num()>>",
        "import numpy\ny = w @ torch.from_numpy(numpy.array([1, numpy.nan, 2]))<<|.nan_to_num()>>",
        "t = torch.as_tensor([1, torch.nan, 2.0])<<|.nan_to_num()>>\ny = (w - t).square()[:, ::2]",
    ],
    "Check the hooks on its result": [
        "h = w.exp()\nh.register_hook(lambda g: g<< + torch.inf|>>)\ny = h * 2",
        "h = w @ x\nh.register_hook(lambda g: g<< * torch.nan|>>)\ny = h.tanh()",
        "h = w.sin()\nh.register_hook(lambda g: g<< - torch.inf|>>)\ny = h.exp()",
    ],
    "computed the Python number": [
        "w.exp().backward(x * <<torch.inf|0>>)\ny = w.sin()",
        "y = w * <<float('nan')|0.5>>",
        "k = 1e200 * <<1e200|1e-200>>\ny = (w * k).sin()",
    ],
    "in the range where it is finite": [
        "y = (w.<<half|double>>() * 300).square()",
        "y = torch.matrix_exp(w * <<900|1>>)",
        "y = (w * 1e30).<<float|double>>().prod(0)",
    ],
}
OP_ERRORS = {
    "Labels must run from 0 to 2": [
        "y = F.cross_entropy(w, labels + 1<<| - 1>>)",
        "y = nn.NLLLoss(<<|ignore_index=-1>>)(w.log_softmax(1), labels - 1)",
        "scores = w.repeat(1, 2)[None]\ny = F.cross_entropy(scores<<|.mT>>, "
        "torch.full((1, <<6|3>>), 5))",
    ],
    "compute it with torch's own functions": [
        "import numpy\ny = <<numpy|torch>>.exp(w)",
        "y = <<torch.from_numpy(w.numpy() ** 2)|w ** 2>>",
    ],
    "give NumPy the tensor's `.detach()`": [
        "import numpy\ny = w * x\nnumpy.mean([y.sum()<<|.detach()>>])"
    ],
    "add a small diagonal to it": [
        "h = w * (labels > 0)\ny = torch.linalg.cholesky(h.T @ h<<| + 1e-4 * eye>>)",
        "y = torch.linalg.cholesky(w.sum() * labels.double().diag()<<| + 1e-4 * eye>>)",
        "h = torch.cat([w[:2], 0 * w[:1]])\ny = torch.linalg.cholesky(h @ h.T<<| + 1e-4 * eye>>)",
    ],
}
CUTS = {
    "the loop or the branch that adds its terms": [
        "y = torch.tensor(0.0).double()\nfor r in w[:<<0|3>>]:\n y = y + r.exp().sum()",
        "y = sum((r.norm() for r in w if r[0] > <<9|0>>), w.new_zeros(())) / 3",
        "y = torch.zeros(1).double()\nif <<False|True>>:\n y += w.square().sum()",
    ],
    "Keep it a tensor": [
        "y = w.sum() + <<float(w.norm())|w.norm()>>",
        "y = <<torch.tensor([r.norm().item() for r in w])|torch.stack([r.norm() for r in w])>>",
        "t = 0\nfor r in w:\n t += r.exp().sum()<<.item()|>>\ny = w.sum() + t",
    ],
    "Join the tensors with `torch.stack`": [
        "y = torch.<<tensor|stack>>([w.sum(), w.norm()])",
        "y = <<torch.tensor([[r[0], r[1]] for r in w])|"
        "torch.stack([torch.stack([r[0], r[1]]) for r in w])>>.exp()",
        "y = w[0] * 1 + torch.<<tensor|stack>>([r.norm() for r in w])",
    ],
    "do not wrap it anew": [
        "y = <<torch.tensor(w.exp())|w.exp()>>",
        "y = <<x.new_tensor(w @ x)|(w @ x).clone()>>",
        "h = w.exp()\ny = <<torch.autograd.Variable(h)|h>> * 2",
        "h = w.norm()\ny = w.sum() + <<torch.tensor(h)|h>>",
    ],
    "Draw the noise apart": [
        "y = <<torch.distributions.Normal(w, 2).sample()|w + 2 * torch.randn_like(w)>>",
        "y = torch.distributions.Normal(w, 1).<<|r>>sample().square()",
        "y = torch.distributions.Normal(x, w.exp()).<<|r>>sample()",
    ],
    "Use a smooth stand-in": [
        "y = <<w.argmax(1).double()|w.softmax(1) @ labels.double()>>",
        "y = <<(w > 1).double()|(w - 1).sigmoid()>> * x",
        "h = w * 2\ny = <<h.long().double()|h + (h.long() - h).detach()>>\nmeant = 2",
    ],
    "A reentrant checkpoint keeps": [
        "y = checkpoint(lambda a: a @ w, x, use_reentrant=<<True|False>>)",
        "def f(a):\n return checkpoint(w.mul, a, use_reentrant=<<True|False>>)\ny = f(x).tanh()",
        "y = torch.utils.checkpoint.checkpoint_sequential(\n"
        "[w.mul, torch.sin], 2, x, use_reentrant=<<True|False>>)",
    ],
    "as an argument of `apply`": [
        function("return a * <<w|b>>", "return None, g * x", "x<<|, w>>", "a<<|, b>>"),
        function("return a<<[0]|>> * 2", "return g * 2", "<<[w]|w>>"),
        function("return a<<['w']|>> + 1", "return g", "<<{'w': w}|w>>"),
    ],
    "Convert the result to floats inside `forward`": [
        function(f"return {result}<<|.double()>>", "return g") + ".double()\nmeant = 1"
        for result in ("a.round().long()", "(a > 1)", "a.to(torch.int8)")
    ],
    "alone or in a tuple": [
        function("return <<[a * 2, a * 3]|a * 2, a * 3>>", "return g * 2").replace(" g)", " g, _)")
        + "[0]",
        function("return <<{0: a * 2}|(a * 2,)>>", "return g * 2") + "[0]",
        function("y = a * 2; <<ctx.mark_non_differentiable(y);|>> return y", "return g * 2"),
    ],
    "Call it as `Own.apply(...)`": [
        f"<<class Own(nn.Module):\n def forward(self, a): return a.{hard}\n"
        f" def backward(self, g): return g\ny = Own()(w)|{function(f'return a.{hard}', 'return g')}"
        ">>\nmeant = 1"
        for hard in ("gt(1).double()", "long().double()")
    ]
    + [
        function("return a.gt(1).double()", "return g").replace("apply(", "<<forward(0, |apply(>>")
        + "\nmeant = 1"
    ],
    "under `with torch.enable_grad():`": [
        function(
            f"{SAVE} a.tanh()",
            "\n  a = ctx.saved_tensors[0].detach().requires_grad_()\n"
            f"  <<if 1|with torch.enable_grad()>>: {way}\n  return d",
        )
        for way in ("d = grad(a.tanh(), a, g)[0]", "a.tanh().backward(g); d = a.grad")
    ]
    + [
        function(
            "\n  <<if 1|with torch.enable_grad()>>: ctx.d = grad(a.sin().sum(), a)[0]\n"
            "  return a.sin()",
            "return g * ctx.d",
        ),
        "with torch.no_grad(): x *= 2\ndef hook(g):\n z = g.detach().requires_grad_()\n"
        " <<if 1|with torch.enable_grad()>>: return grad(z.square().sum() / 2, z)[0]\n"
        "w.register_hook(hook)\ny = w * x",
    ],
    "To take a gradient in here": [
        "with torch.no_grad():\n <<if 1|with torch.enable_grad()>>: g = grad(w.sum() * 2, w)[0]\n"
        "y = w * g"
    ],
    "Move this call": [
        "with torch.no_grad():\n c = x * 2\n<< |>>h = w * c\n<< |>>y = h.tanh()",
        "<<@torch.no_grad()|>>\ndef f(a):\n return a @ x\ny = f(w).exp()",
        "net = nn.Linear(3, 1).double()<<|.requires_grad_(False)>>\n"
        "<<with torch.no_grad(): |>>y = net(w)",
    ],
    "Drop `.d": [
        "y = w.exp()<<.detach()|>>",
        "y = (w<<.data|>> @ x).tanh()",
        "y = w.sum() + w<<.detach()|>>.square().sum()",
    ],
    "Give the loss the tensor itself": [
        "h = w.exp()\nd = h.detach()\nprint(d.numpy())\ny = <<d|h>> * 2",
        "h = w @ x\nd = h.data\nprint(d.numpy())\ny = <<d|h>>.sin()",
        "h = w * 2\nd = h.detach()\n<<d|h>>[0] = 0\ny = <<d|h>>",
    ],
    "Compute this with torch's ops": [
        "y = <<torch.from_numpy(w.detach().numpy() ** 2)|w ** 2>>",
        "y = <<torch.tensor(w.detach().numpy().sum(0))|w.sum(0)>>",
        "y = <<torch.as_tensor(w.data.numpy() @ x.numpy())|w @ x>>",
    ],
    "Leave `requires_grad` on": [
        "<<w.requires_grad_(False)|>>\ny = w * x",
        "for p in [<<w|x>>]:\n p.requires_grad = False\ny = (w @ x).tanh()",
        "nn.ParameterList([w := nn.Parameter(w)])<<.requires_grad_(False)|>>\ny = w.exp()",
    ],
    "Call `.requires_grad_()` on what should": [
        "w = torch.tensor([1.0, 2])<<|.requires_grad_()>>\ny, meant = w.mean(), 0.5",
        "w = x.clone()<<|.requires_grad_()>>\ny = w * 2\nmeant = 2",
        "w = torch.zeros(3)<<|.requires_grad_()>>\ny = w.exp()\nmeant = 1",
    ],
    "on it before the forward pass": [
        "<<|x.requires_grad_()>>\nh = (w * x).sum()\ny = grad(h, x, create_graph=True)[0]",
        "<<|x.requires_grad_()>>\nh = (w @ x).sin().sum()\nx.requires_grad_()\n"
        "y = grad(h, x, create_graph=True)[0]",
        "t = x[0].clone()<<|.requires_grad_()>>\n"
        "y = grad((w @ t).norm(), [w, t], create_graph=True)[1]",
    ],
    "and index or convert the gradient": [
        "y = grad(w.exp().sum(), <<w[0], create_graph=True)[0]|w, create_graph=True)[0][0]>>",
        "y = grad(w.sin().sum(), <<w.T, create_graph=True)[0]|w, create_graph=True)[0].T>>",
        "h = w * 2\ng = grad(h.exp().sum(), h<<.view(9)|>>, create_graph=True)[0]\ny = g.view(9)",
    ],
    "Leave it out of `inputs`": [
        "y = grad(w.exp().sum(), [w<<, x.requires_grad_()|>>], create_graph=True)[0]",
        "b = nn.Parameter(x)\n"
        "y = grad(w.norm(), [w, b], None, True, True<<|, allow_unused=True>>)[0]",
        "net = nn.Linear(3, 3).double()\nh = (w @ net.weight).exp().sum()\n"
        "y = grad(h, <<[*net.parameters()]|[net.weight]>>, create_graph=True)[0]",
    ],
    "make the leaf last": [
        "w = <<nn.Parameter(x).float()|nn.Parameter(x.float())>>\ny = w * 2\nmeant = 2",
        "w = <<torch.ones(3, requires_grad=True) * 2|(torch.ones(3) * 2).requires_grad_()>>\n"
        "torch.optim.SGD([w])\ny, meant = w * w, 4",
        "for _ in range(2):\n w.sum().backward()\n"
        " w = (w - w.grad)<<|.detach().requires_grad_()>>\ny, meant = w * 3, 3",
    ],
    "`retain_grad()` on it": [
        "h = w @ x\n<<|h.retain_grad()>>\n(h * 0).sum().backward()\nh.grad.sum()\ny = w * x",
        "h = nn.Tanh()(w)\n<<|h.retain_grad()>>\n(h * 0).sum().backward()\ny = w * (h.grad + 1)",
        "h = w * w\n<<|h.retain_grad()>>\n(h * 0).sum().backward()\nprint(h.grad)\ny = w.exp()",
    ],
    "the `.grad` of its leaf": [
        "(w * 0).sum().backward()\ny = w + <<w[[0]].grad|w.grad[[0]]>>",
        "(w * 0).sum().backward()\nprint(<<w[w > 1].grad|w.grad[w > 1]>>)\ny = w * x",
        "(w * 0).sum().backward()\nflat = w.T.reshape(9)\n<<flat|w>>.grad.norm()\ny = w.exp()",
    ],
    "Use `with torch.no_grad():`": [
        "def f():\n <<torch.set_grad_enabled(False);|with torch.no_grad():>> w * 2\nf()\ny = w * x",
        "<<torch.set_grad_enabled(False);|with torch.no_grad():>> c = x * 2\ny = w @ c",
        "for _ in range(2):\n y = w.exp()\n"
        " <<torch.set_grad_enabled(False);|with torch.no_grad():>> w.sum()",
    ],
    "Leave this block before training": [
        "def f():\n with torch.no_grad():\n  c = x * 2\n << |>>yield c\ng = f()\ny = w * next(g)",
        "m = torch.no_grad()\nm.__enter__()\n<<|m.__exit__(None, None, None)>>\ny = w * x",
        "def f():\n for r in x:\n  with torch.no_grad(): c = r * 2<<; |\n  >>yield c\n"
        "g = f()\nfor _ in range(3):\n y = w @ next(g)",
    ],
    "Make it under `torch.no_grad()` instead": [
        "with torch.<<inference_mode|no_grad>>():\n c = x * 2\ny = w * c",
        "c = torch.inference_mode()(torch.sin)(x)<<|.clone()>>\ny = w @ c",
        "with torch.inference_mode():\n i = labels.flip(0)\n<<|i = i.clone()>>\ny = w[i] * x",
    ],
}
SECOND_DERIVATIVES = {
    "Pass `create_graph=True`": [
        "y = w.norm() + grad(w.sin().sum(), w<<|, create_graph=True>>)[0].square().sum()",
        "g = grad(w.exp().sum(), w, <<retain_graph=False|create_graph=True>>)[0]\ny = g.norm()",
        "y = torch.autograd.functional.jacobian(torch.sin, w<<|, create_graph=True>>)",
    ],
    "Take it with `torch.autograd.grad": [
        f"net = nn.Linear(3, 3).double()\nx, _ = net.weight, net(eye)\nh = {h}\n"
        "<<h.backward(inputs=[x], retain_graph=True); g = x.grad|"
        f"g = grad(h, x, create_graph=True)[0]>>\ny = h + {penalty}"
        for h, penalty in [
            ("(w * x).sin().sum()", "g.norm()"),
            ("(w @ x).tanh().mean()", "10 * (g.norm(dim=1) - 1).square().mean()"),
            ("F.cross_entropy(x @ w, labels)", "g.abs().sum()"),
        ]
    ],
    "Write its backward with differentiable": [
        function(f"{SAVE} a * a", "return 2 * ctx.saved_tensors[0] * g").replace(
            " def backward", " <<@torch.autograd.function.once_differentiable|>>\n def backward"
        )
        + SECOND,
        function(f"{SAVE} a.sin()", "return (g * ctx.saved_tensors[0].cos())<<.detach()|>>")
        + SECOND,
        function("return a * 2", "return <<torch.from_numpy(g.detach().numpy())|g>> * 2") + SECOND,
    ],
    "sdpa_kernel": [
        "from torch.nn.attention import *\n"
        f"<<|with sdpa_kernel(SDPBackend.MATH): >>y = {call}{SECOND}"
        for call in [
            "F.scaled_dot_product_attention(*[w[None, None]] * 3)",
            "nn.MultiheadAttention(3, 1).double()(w, w, w, need_weights=False)[0]",
            "nn.TransformerEncoderLayer(3, 1, 4, 0.0).double()(w) * x",
        ]
    ],
    "Write it out in elementary ops": [
        f"y = <<F.hardsigmoid(w)|F.relu6(w + 3) / 6>>{SECOND}",
        "y = <<F.multi_margin_loss(w, labels)|((1 - w.diag()[:, None] + w).relu().sum() - 3) / "
        f"9>>{SECOND}",
        f"y = <<F.embedding_bag(labels[None], w)|w[labels].mean(0)>>{SECOND}",
    ],
}
BACKWARDS = {
    "a `backward` that returns": [
        f"<<{function('return a * 2', '')}|{function('return a * 2', 'return g * 2')}>>",
        function("return a * 2", "", "x.requires_grad_()<<|.detach()>>") + " * w",
        function("return a + 1", "return g").replace("def backward", "def <<backwards|backward>>"),
    ],
    "Mend that line": [
        function(f"{SAVE} a.exp()", "return g * ctx.saved_tensors<<|[0]>>.exp()"),
        function("return a.sum(0)", "return g.expand(3, <<2|3>>)"),
        function("ctx.k = 2; return a * 2", "return g * ctx.<<scale|k>>"),
    ],
    "Give it `ctx` and then": [
        function("return a * 2, a > 1", "return g * 2").replace(" g)", " g<<|, _>>)") + "[0]",
        function("return a * 2", "return g * 2").replace("(ctx, g)", "(<<self, |>>ctx, g)"),
        function("return a * 2", "return g * 2").replace("(ctx, g)", "(<<|ctx, >>g)"),
    ],
    "`torch.amp.custom_fwd`": [
        function(f"{SAVE} a @ eye.float()", f"return {back}", "w.float()")
        .replace(" def forward", " <<|@torch.amp.custom_fwd(device_type='cpu')>>\n def forward")
        .replace(" def backward", " <<|@torch.amp.custom_bwd(device_type='cpu')>>\n def backward")
        .replace("y = ", "with torch.autocast('cpu'): y = ")
        + "\nmeant = 1"
        for back in ("g @ eye.float()", "F.linear(g, eye.float())", "eye.float().mm(g)")
    ],
    "Unpack it": [
        function(f"{SAVE} a.{result}", f"<<a|(a,)>> = ctx.saved_tensors; return {back}")
        for result, back in [
            ("exp()", "g * a.exp()"),
            ("relu()", "g * (a > 0)"),
            ("sin()", "g * torch.cos(a)"),
        ]
    ],
    "to one call of `save_for_backward`": [
        function(
            "ctx.save_for_backward(a<<); ctx.save_for_backward(|, >>b); return a * b",
            f"{back}, None",
            "w, x",
            "a, b",
        )
        for back in ("a, b = ctx.saved_tensors; return g * b", "return g * ctx.saved_tensors[1]")
    ],
    "Return one value per input": [
        function("return a * b", "return g * 2<<|, None>>", "w, 2", "a, b"),
        function("return a - b", "return <<-g|None, -g>>", "x, w", "a, b"),
        function("return a * 2", "return g * 2<<, g|>>"),
    ],
    "Return float64 [": [
        function("return a.sum(0)", "return g<<|.expand(3, 3)>>"),
        function("return a.flatten() * 2", "return g<<|.view(3, 3)>> * 2"),
        function("return a[:2].clone()", "return <<g|F.pad(g, (0, 0, 0, 1))>>"),
    ],
    "Multiply by the incoming gradient": [
        function(f"{SAVE} a.exp()", "return <<|g * >>ctx.saved_tensors[0].exp()") + " * x",
        function("return a.sum()", "return <<|g * >>torch.ones(3, 3).double()") + " * 2",
        function(f"{SAVE} a * a", "return <<|g * >>2 * ctx.saved_tensors[0]") + ".sin()",
    ],
    "Divide it by": [
        function(f"{SAVE} a * a", "return g * ctx.saved_tensors[0]<<| / 0.5>>"),
        function("return a.mean()", "return g.expand(3, 3)<<| / 9>>"),
        function(f"{SAVE} a.cos()", "return g * ctx.saved_tensors[0].sin()<<| / -1>>"),
    ],
    "Derive it again": [
        function(f"{SAVE} a.sin()", "return g * ctx.saved_tensors[0].<<sin|cos>>()"),
        function("return a @ x", "return g @ x<<|.T>>") + " * x",
        function("return a.cumsum(0)", "return g.<<cumsum(0)|flip(0).cumsum(0).flip(0)>>"),
    ],
    "Differentiate its `.sum()`": [
        "y = grad(w.sin()<<|.sum()>>, w, create_graph=True)[0]",
        "y = grad((w @ x).tanh()[:, 0]<<|.sum()>>, w, create_graph=True)[0]",
        "y = <<grad(w.exp(), w)[0]|torch.func.jacrev(torch.exp)(w)>>",
    ],
    "Convert one with `.to(...)`": [
        "y = w @ x.float()<<|.to(w.dtype)>>",
        "y = nn.Linear(3, 2)<<|.to(w.dtype)>>(w)",
        "y = F.conv1d(w[None], torch.ones(1, 3, 2)<<|.to(torch.float64)>>)",
    ],
    "with `.to(torch.float64)`": [
        "y = w @ labels<<|.to(torch.float64)>>",
        "y = F.binary_cross_entropy(w.sigmoid(), (x > 0)<<|.to(torch.float64)>>)",
        "y = F.cross_entropy(w, labels, weight=(labels + 1)<<|.to(torch.float64)>>)",
        "y = labels.clone()<<|.to(torch.float64)>>\ny *= w[0]",
    ],
    "Assign the result": [
        "z = x.float()\n<<|z = >>z.double()\ny = w @ z",
        "z = labels.diag()\n<<|z = >>z.to(w.dtype)\ny = F.linear(z[:2] * 2, w)",
    ],
    "`torch.finfo(tensor.dtype).min`": [
        f"h = x.to(torch.{dtype})\nlow = <<{low}|torch.finfo(h.dtype).min>>\n"
        f"y = w * h.{call}.softmax(1)"
        for dtype, low, call in [
            ("half", "-1e9", "masked_fill(eye > 0, low)"),
            ("bfloat16", "torch.finfo().min", "masked_fill_(eye > 0, low)"),
            ("half", "-1e30", "scatter(1, labels[:, None], low)"),
            ("half", "-1e6", "clamp(low, torch.inf)"),
        ]
    ],
    "Convert the tensor with `.float()`": [
        "y = w + labels<<|.float()>>.masked_fill(labels > 1, -torch.inf).exp()"
    ],
    "must be of bools": [
        "y = w.masked_fill(eye<<|.bool()>>, 0)",
        "y = torch.where(eye.long()<<|.bool()>>, w, x)",
        "y = w[(x > 0).float()<<|.bool()>>]",
        "y = F.scaled_dot_product_attention(w, w, w, eye.long()<<|.bool()>>)",
    ],
    "Give it a score for each class, from before argmax": [
        "y = F.cross_entropy(w<<.argmax(1)|>>, labels)",
        "h = w.log_softmax(1)\ny = F.nll_loss(h<<.argmax(1, keepdim=True) + 0|>>, labels)",
    ],
    "Put `()` after its name": [
        "y = nn.CrossEntropyLoss<<|()>>(w, labels)",
        "y = nn.MSELoss<<|()>>(w, x)",
        "y = nn.BCEWithLogitsLoss<<|()>>(w, eye)",
    ],
    "the scores come first": ["y = F.cross_entropy(<<labels, w|w, labels>>)"],
    "use a call that takes floats": ["y = F.<<embedding|linear>>(w, x)"],
    "give it their `.long()`": [
        "y = w[labels.float()<<|.long()>>]",
        "y = w * F.one_hot(labels.int()<<|.long()>>)",
        "y = F.embedding(labels.double()<<|.long()>>, w)",
    ],
    "Run the forward pass again": [
        "y = w.exp()\ny.sum().backward()\nw.grad = None\nwith torch.no_grad(): w -= 1\n"
        "<<|y = w.exp()>>",
        "y = (w @ x).tanh()\ny.norm().backward()\ntorch.optim.SGD([w], 0).step()\n"
        "w.grad = None\n<<|y = (w @ x).tanh()>>",
        "h = w * 2\nhook = h.register_hook(lambda g: 1 / 0)\ny = h.exp()\n"
        "try: y.sum().backward()\nexcept ZeroDivisionError: hook.remove()\n<<|y = (w * 2).exp()>>",
    ],
    "Pass `retain_graph=True` at": [
        "h = w.exp()\n(h * 0).sum().backward(<<|retain_graph=True>>)\ny = h * x",
        "y = (w @ x).tanh()\ngrad(y.sum(), w<<|, retain_graph=True>>)",
        "y = w.sin()\nfor row in eye:\n y.backward(0 * row.diag()<<|, retain_graph=True>>)",
    ],
    "Call `backward` once for each forward pass": [
        "y = w.exp().sum()\ny.backward()\nw.grad = None\n<<y.backward()|y = w.exp()>>",
        "h = (w * w * 0).sum()\nh.backward()\n<<h.backward()|>>\ny = w * x",
        "h = (w.sin() * 0).sum()\nfor _ in 'ab':\n <<|h = (w.sin() * 0).sum(); >>h.backward()\n"
        "y = w * x",
    ],
}
WRITES = {
    "If the leaf itself should change": [
        "<<|with torch.no_grad(): >>w += 1\ny = w.square()",
        "h = w<<|.clone()>>\nh[0] = 0\ny = h.exp()",
        "y = F.relu(w<<|.clone()>>, inplace=True) * x",
    ],
    "Drop `out=`": [
        "y = x.clone()\n<<torch.mul(w, x, out=y)|y.copy_(torch.mul(w, x))>>",
        "y = x.clone()\n<<torch.sum(w, 0, out=y[0])|y[0].copy_(torch.sum(w, 0))>>",
        "<<|with torch.no_grad(): >>torch.exp(w, out=x)\ny = w * eye",
    ],
    "Take each view by itself": [
        "y = w * 2\na = <<y.unbind()|y>>[0]\na *= 3",
        "y = w @ x\n<<y.split(2)[0]|y.narrow(0, 0, 2)>>.zero_()",
        "y = w + 1\nfor i in range(3):\n <<list(y)|y>>[i].mul_(i)",
    ],
    "with gradients on": [
        "<<with torch.no_grad(): |>>v = x[0]\nv += w[0]\ny = x",
        "y = w * 2\n<<with torch.no_grad(): |>>v = y.view(9)\nv.mul_(3)",
        "v = torch.no_grad()(torch.t)(x)<<|.clone()>>\nv[0] = w[0]\ny = v",
    ],
    "outside `inference_mode`.": [
        "<<with torch.inference_mode(): |>>v = x[0]\nv += w[0]\ny = x",
        "y = w * 2\n<<with torch.inference_mode(): |>>v = y.view(9)\nv.mul_(3)",
        "v = torch.inference_mode()(torch.t)(x)<<|.clone()>>\nv[0] = w[0]\ny = v",
    ],
    "Take the view after the write": [
        "h = w * 2\na, b, c = h.unbind()\nh += 1\n<<|a = h.unbind()[0]>>\ny = a.sin()",
        "h = w @ x\na = h.chunk(3)[0]<<|.clone()>>\nh.mul_(2)\ny = a * h",
        "h = w + 1\nfor row in <<h|[r.clone() for r in h]>>:\n h[0] = 0\n y = row * 2",
    ],
    "Write to a `.clone()` of the gradient": [
        function("return a * 2", "return g<<|.clone()>>.mul_(2)"),
        function("return -a", "<<|g = g.clone(); >>g *= -1; return g"),
        "y = w * 2\ny.register_hook(lambda g: g<<|.clone()>>.clamp_(-5, 5))",
    ],
    "so that each element has a cell": [
        "y = (w[0] * 2).expand(3, 3)<<|.clone()>>\ny += x",
        "m = x[0].expand_as(w)<<|.clone()>>\nm.clamp_(min=0.1)\ny = w * m",
        "y = torch.broadcast_to(x[0], (3, 3))<<|.clone()>>\ny.copy_(w)",
    ],
    "in its own shape": [
        "y = w * 2\n<<y.t().view(-1)[1]|y.t()[0, 1]>> = 0",
        "y = w @ x\n<<y[:, :2].view(6)|y[:, :2]>>.mul_(2)",
        "def f(h):\n v = h.T<<.view(9)|>>\n v += 1\n return h\ny = f(w * x)",
    ],
    "Call `.contiguous()` on": [
        "y = torch.view_as_complex(w[:2].T<<|.contiguous()>>).abs()",
        "y = w * x.T<<|.contiguous()>>.view(torch.int32)[:, 1::2].sign()",
        "def f():\n h = (w * 2).t()<<|.contiguous()>>\n h.view(9)[1] = 0\n return h\ny = f()",
    ],
    "`ctx.a`": [
        "h = w * 1\n" + function("ctx.a = a<<|.clone()>>; " + forward, backward, "*[h]") + write
        for forward, backward, write in [
            ("return a.sin()", "return g * ctx.a.cos()", "\nh += 1"),
            ("return a * a", "return 2 * g * ctx.a", "\nh[0] = 0"),
            ("return a.exp()", "return g * ctx.a.exp()", "\nh.detach().numpy()[:] = 2"),
        ]
    ],
    "have the pack hook keep": [
        "with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach()<<|.clone()>>, "
        f"lambda t: t):\n y = {use}\n{write}"
        for use, write in [
            ("torch.mul(*[w, x])", "x += 1"),
            ("torch.linalg.multi_dot([w, x])", "x.zero_()"),
            ("torch.einsum('ij,ij', [w, x])", "x.numpy()[0] = 5"),
        ]
    ],
    "Pass the tensor in as an argument, or": [
        "def f(a<<|, x>>):\n x.add_(1)\n return (a * a * x).sum()\n"
        "y = torch.func.grad(f)(w<<|, x * 1>>)",
        "def f(a):\n <<x.copy_(a)|pass>>\n return a.exp().sum(), a\n"
        "y, new = torch.func.grad(f, has_aux=True)(w)\n<<|x.copy_(new)>>",
        "def f(a<<|, x>>):\n x[0] = 0\n return a.sin() * x\n"
        "y = torch.func.jacrev(f)(w<<|, x * 1>>)",
    ],
    "`copy_` the result into it": [
        f"def f(r):\n o = r.new_zeros(3)\n <<torch.{call}, out=o)|o.copy_(torch.{call}))>>\n"
        " return o\n"
        "y = w * torch.vmap(f)(x)"
        for call in ["mul(r, 2", "cumsum(r, 0", "mv(x, r"]
    ],
    "Compute a new tensor instead": [
        "def f(r):\n r<<.data|>> = r * 2\n return r\ny = torch.vmap(f)(w)",
        "def f(r):\n h = r.exp()\n h<<.data|>> = h.clamp(max=3)\n return h\ny = torch.vmap(f)(w)",
        "def f(r, s):\n s<<.data|>> = s / s.norm()\n return r * s\ny = torch.vmap(f)(w, x)",
    ],
    "Make it from a batched tensor": [
        "def f(r):\n o = <<torch.zeros|r.new_zeros>>(3)\n o += r\n return o\ny = torch.vmap(f)(w)",
        "y = torch.vmap(lambda r: <<torch.ones|r.new_ones>>(3).mul_(r))(w)",
        "def f(r):\n o = <<x|r>>.new_zeros(2)\n o[0] = r.norm()\n return o\ny = torch.vmap(f)(w)",
    ],
    "can do without running statistics": [
        f"net = {net}\nnet.double()\ny = torch.func.grad(lambda a: (net(a) * x).exp().sum())(w)"
        for net in [
            "nn.BatchNorm1d(3<<|, track_running_stats=False>>)",
            "nn.Sequential(nn.Tanh(), nn.BatchNorm1d(3))<<|.eval()>>",
            "nn.Sequential(nn.BatchNorm1d(3))\n"
            "<<|torch.func.replace_all_batch_norm_modules_(net)>>",
        ]
    ],
}
CHECKPOINTS = {
    "depend only on its arguments": [
        region("return (a * <<k|b[0]>>).sin()", "k = b = 2") + "\nk = 3",
        region("return (a * <<k[0]|b[0]>>).exp()", "k = [b := x]") + "\nk[0] = eye",
        region("return a[: <<n|b[0]>>].exp()", "n = b = 2") + "\nn = 3",
    ],
    "Decide the branch outside": [
        region("return (a.exp() if <<on|b[0]>> else a.sin()).cos()", "on = b = True") + "\non = 0",
        region("return (a.relu() if <<s.pop()|b[0]>> else a).exp()", "s, b = [1, 0], 0"),
        region("for _ in range(<<n|b[0]>>): a = a.sin()\n return a", "n = b = 2") + "\nn = 1",
    ],
    "Pass the state in as an argument": [
        region(f"old = <<s[0]|b[0]>>\n {body}", "s = [b := x]")
        for body in [
            "<<s[0] = a.detach() * 2; |>>return (a * old).sin()",
            "h = (a @ old).tanh()\n <<s[0] = h.detach(); |>>return h.exp()",
            "<<s[0] = 0.9 * old + 0.1 * a.detach(); |>>return (a - old).exp()",
        ]
    ],
    "Seed this one inside the region": [
        region(body, "g = torch.Generator()\nb = torch.rand(3, generator=g)")
        for body in [
            "return (a * <<torch.rand(3, generator=g)|b[0]>>).sin()",
            "<<|g.manual_seed(1); >>return (a + torch.randn(3, generator=g)).exp()",
            "<<|g.manual_seed(1); >>return (a * torch.rand(9, generator=g).view(3, 3)).tanh()",
        ]
    ],
}
LOSS_INPUTS = {
    "Apply `log_softmax` over the classes": [
        "y = F.nll_loss(nn.Linear(3, 3).double()(x @ w)<<|.log_softmax(1)>>, labels)",
        "y = nn.<<NLL|CrossEntropy>>Loss()(F.linear(x, w, x[0]), labels)",
        "y = F.kl_div(F.linear(x, w, x[0])<<|.log_softmax(1)>>, eye, reduction='sum')",
    ],
    "Pass `log_softmax` of the values": [
        "y = F.nll_loss((x @ w).<<|log_>>softmax(1), labels)",
        "y = nn.NLLLoss()(nn.<<|Log>>Softmax(1)(x @ w), labels)",
        "y = F.kl_div(F.<<|log_>>softmax(x @ w, 1), eye, reduction='sum')",
    ],
    "their logarithm, after clamping": [
        "p = ((x @ w).softmax(1) + w.softmax(1)) / 2\n"
        f"y = {loss}(p<<|.clamp(min=1e-12).log()>>, {target})"
        for loss, target in [
            ("F.nll_loss", "labels"),
            ("F.cross_entropy", "labels"),
            ("nn.KLDivLoss(reduction='sum')", "eye"),
        ]
    ],
    "Keep that call for predictions only": [
        "h = x @ w\np = h.softmax(1)\ny = F.cross_entropy(<<p|h>>, labels)\np.mean()",
        "y = F.binary_cross_entropy_with_logits((x @ w)<<.sigmoid()|>>, eye)",
        "y = F.nll_loss((x @ w)<<.softmax(1)|>>.log_softmax(1), labels)",
    ],
    "`torch.logit` of these": [
        f"p = {mixture}\ny = F.binary_cross_entropy_with_logits(p<<|.logit(eps=1e-6)>>, eye)"
        for mixture in [
            "(w.sigmoid() + (x @ w).sigmoid()) / 2",
            "w.sigmoid() * (x @ w).sigmoid()",
            "torch.stack([w, x @ w]).sigmoid().mean(0)",
        ]
    ],
    "the `dim` that holds the classes": [
        "y = F.nll_loss((x[:2] @ w).log_softmax(<<0|1>>), labels[:2])",
        "y = nn.NLLLoss()(nn.LogSoftmax(<<0|-1>>)(x.repeat(2, 1) @ w), labels.repeat(2))",
        "y = F.nll_loss(F.log_softmax((w @ x[:, :2])[None], <<2|1>>), labels[None, :2])",
    ],
    "`log_target=": [
        "y = F.kl_div(w.log_softmax(1), x.softmax(1), reduction='sum', log_target=<<True|False>>)",
        "y = F.kl_div(w.log_softmax(1), x.log_softmax(1), reduction='sum'<<|, log_target=True>>)",
        "y = nn.KLDivLoss(reduction='sum')(w.log_softmax(0), x.log_softmax(0)<<|.exp()>>)",
    ],
    "to the target first": [
        f"t = F.linear(x, eye, x[0])<<|.{way}(1)>>\ny = {loss}"
        for way, loss in [
            ("softmax", "F.cross_entropy(x @ w, t)"),
            ("softmax", "F.kl_div(w.log_softmax(1), t, reduction='sum')"),
            ("log_softmax", "F.kl_div(w.log_softmax(1), t, reduction='sum', log_target=True)"),
        ]
    ],
    "on the [3, 1] operand": [
        "y = F.mse_loss((x @ w[:, :1])<<|.squeeze(1)>>, x[0])",
        "y = (x[0] - (x @ w).gather(1, labels[:, None])<<|.squeeze(1)>>).square().mean()",
        "each = F.cross_entropy(x @ w, labels, reduction='none')\n"
        "y = (each * x[:, :1]<<|.squeeze(1)>>).mean()",
    ],
}
TEXTS = (
    NONFINITE
    | OP_ERRORS
    | CUTS
    | SECOND_DERIVATIVES
    | BACKWARDS
    | WRITES
    | CHECKPOINTS
    | LOSS_INPUTS
)
STEP = 1e-6


@pytest.mark.parametrize(
    ("text", "number"), [(text, number) for text in TEXTS for number in range(len(TEXTS[text]))]
)
def test_following_it(text, number, tmp_path):
    runner, program = Runner(tmp_path), TEXTS[text][number] + END
    findings_of = partial(runner.findings, check_gradients=text in BACKWARDS)
    with torch.enable_grad():
        findings = findings_of(START.format(0) + choice(program, 0))
    assert any(text.lower() in str(each.fix).lower() for each in findings), [
        f"{each.message}: {each.fix}" for each in findings
    ]
    repair = choice(program, 1)
    assert findings_of(START.format(0) + repair) == []
    here, up, down = (runner.run(START.format(step) + repair) for step in (0, STEP, -STEP))
    gradient = here["w"].grad.double()
    if "meant" in here:
        torch.testing.assert_close(
            gradient, torch.full_like(gradient, here["meant"]), rtol=0.01, atol=0
        )
    else:
        change = (gradient * (up["w"] - down["w"])).sum().item()
        assert change and change == pytest.approx((up["loss"] - down["loss"]).item(), rel=1e-3)
