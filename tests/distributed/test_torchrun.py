import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.distributed.world import LOOPBACK

ROOT = Path(__file__).parents[2]


def test_the_example_in_the_docs_learns_the_weights(tmp_path):
    page = (ROOT / "docs" / "distributed.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(# train\.py.*?)```", page, re.S)[1])
    arguments = re.search(r"^torchrun (.*)", page, re.M)[1].split()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", *arguments],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "[1.0, -2.0, 3.0]"
