import os
import sys

import pexpect


def test_terminal_ipython_prints_the_finding(tmp_path):
    shell = pexpect.spawn(
        sys.executable,
        ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"],
        env={**os.environ, "IPYTHONDIR": str(tmp_path)},
        encoding="utf-8",
        timeout=120,
    )
    lines = ["%load_ext workbench", "import torch", "x = torch.ones(2, 3).t()", "x.view(-1)"]
    try:
        for number, line in enumerate(lines, 1):
            shell.expect_exact(f"In [{number}]: ")
            shell.sendline(line)
        shell.expect_exact("In [5]: ")
    finally:
        shell.close(force=True)
    traceback, finding = shell.before.split("error[noncontiguous-view]")
    assert "RuntimeError: view size is not compatible" in traceback
    assert "> laid out  In[3]:1  x = torch.ones(2, 3).t()" in finding
