import pytest
from kernel import running_kernel


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("memory")) as kernel:
        assert "No tensor" in kernel.ok("%load_ext workbench\n%workbench memory").finding
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reset -f\n1 / 0")
    shared_kernel.ok("%reload_ext workbench\nimport gc, torch, numpy as np\ngc.collect();")
    return shared_kernel


def holders(kernel):
    """By chain, the rest of each row."""
    _, _, *rows = kernel.ok("%workbench memory").finding.splitlines()
    cells = [[cell.strip() for cell in row.split("  ") if cell.strip()] for row in rows]
    return {row[2]: (row[0], *row[3:]) for row in cells}


@pytest.mark.parametrize("level", ["on", "full", "off"])
def test_what_holds_memory_now(kernel, level):
    made = kernel.ok(
        f"%workbench {level}\n"
        "model = torch.nn.Linear(1000, 1000, bias=False)\n"
        "history = [model(torch.ones(750, 1000)).sum() for _ in range(2)]\n"
        "array = np.from_dlpack(torch.ones(2_000_000))\n"
    )
    output = kernel.ok("torch.ones(250_000)")
    kernel.run("def fail():\n    batch = torch.ones(500_000)\n    1 / 0\nfail()")
    found = holders(kernel)
    assert {chain: row[0] for chain, row in found.items() if "MB" in row[0]} == {
        "array -> DLPack": "8.0 MB",
        "history[*] -> grad_fn": "6.0 MB",
        "model.weight": "4.0 MB",
        "the last traceback -> fail(): batch": "2.0 MB",
        f"Out[{output.number}]": "1.0 MB",
    }
    assert found[f"Out[{output.number}]"][1] == "kept by the notebook"
    assert (found["array -> DLPack"][-1] == f"In[{made.number}]:4") == (level != "off")


def test_looking_keeps_nothing_alive(kernel):
    kernel.ok(
        "import weakref\ngc.disable()\nx = torch.ones(9)\nr = weakref.ref(x.untyped_storage())"
    )
    kernel.ok("c = [torch.ones(10**6)]\nc.append(c)\ndel c")
    assert holders(kernel)["<list>[0]"][:2] == ("4.0 MB", "kept by a reference cycle")
    assert kernel.ok("del x\ngone = r() is None\ngc.enable()\ngone").result == "True"


def test_a_deep_graph_that_was_never_recorded_is_still_freed_safely(kernel):
    kernel.ok(
        "%workbench off\nx = torch.ones(1, requires_grad=True)\nfor _ in "
        "range(150_000):\n    x = x + 1"
    )
    assert "x" in holders(kernel)
    assert kernel.ok("del x\n1 + 1").result == "2"


def test_outputs_that_pile_up_are_told_of_once(kernel):
    cells = [kernel.ok(f"torch.ones(2_000_000) * {number}") for number in range(12)]
    (told,) = [cell for cell in cells if cell.displays]
    assert "grows by 8.0 MB a cell, held by the notebook's own history" in told.finding
    assert "Out[" in told.finding and "%reset -f out" in told.finding
    kernel.ok("%reset -f out")
    assert not any("Out" in chain for chain in holders(kernel))


def test_a_leak_in_a_cell_and_not_in_the_next(kernel):
    kernel.ok("class Log:\n    items = []\n    def add(self, x):\n        self.items.append(x)")
    cell = kernel.ok(
        "model, log = torch.nn.Linear(256, 256), Log()\n"
        "for _ in range(12):\n"
        "    out = model(torch.ones(256, 256))\n"
        "    out.sum().backward()\n"
        "    log.add(out)\n"
    )
    assert cell.finding.startswith("warning[memory-leak]") and "Log.items[" in cell.finding
    assert cell.cause.startswith(f"In[{cell.number - 1}]:4  self.items.append(x)")
    assert kernel.ok("model(torch.ones(256, 256)).sum().backward()").displays == []


UNUSUAL = """
import types, weakref
from torch._subclasses import FakeTensorMode
class Tagged(torch.Tensor): pass
class Exploding:
    def __getattr__(self, name): raise SystemError(name)
    __class__ = property(lambda self: 1 / 0)
escaped = []
torch.func.vmap(torch.func.grad(lambda x: escaped.append(x.exp()) or x.sum()))(torch.ones(2, 3))
with torch.inference_mode():
    inference = torch.ones(3)[1:]
with FakeTensorMode():
    fake = torch.ones(10**9)
base = torch.ones(4, requires_grad=True).clone()
stale = base.unbind()[0]
base += 1
odd = [
    torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), torch.ones(10**9, device="meta"),
    torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), torch.ones(0),
    torch.ones(2).to_mkldnn(),
    torch.nn.LazyLinear(2), torch.ones(2).as_subclass(Tagged), Exploding(), weakref.proxy(base),
    np.ma.masked_array([1]), np.array([torch.ones(2), None], dtype=object), (x for x in [base]),
    torch.UntypedStorage(0), {Exploding(): torch.ones(1)},
]
held = types.SimpleNamespace(subclass=torch.ones(10**6).as_subclass(Tagged))
held.raw = torch.UntypedStorage(2 * 10**6)
"""


def test_unusual_tensors_and_objects(kernel):
    kernel.ok(UNUSUAL)
    found = {
        chain: row[0]
        for chain, row in holders(kernel).items()
        if "kB" not in row[0] and " B" not in row[0]
    }
    assert found == {"held.subclass": "4.0 MB", "held.raw": "2.0 MB"}
