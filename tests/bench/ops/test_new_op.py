"""The recipe in docs/architecture.md, followed in a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SCRIPT = """
import samebits, torch
from samebits._cli import app

app(["list"], standalone_mode=False)
silu = torch.nn.functional.silu
for kernel in ("torch", lambda x: silu(x) * (1 + 2**-23 * (len(x) > 3)), torch.relu):
    record = samebits.check("silu", kernel, dtype="fp32", shape="width=64", checks=["batch"])
    print(record.checks["batch"].verdict, record.accurate, bool(record.timings))
"""


def test_an_op_takes_one_file_and_one_entry(tmp_path):
    recipe = (ROOT / "docs/architecture.md").read_text().partition("## Adding an op")[2]
    source, entry = re.findall(r"```python\n(.*?)\n```", recipe, re.DOTALL)[:2]
    package = shutil.copytree(ROOT / "src/samebits", tmp_path / "samebits")
    shutil.copytree(ROOT / "suites", package / "suites")
    (package / "_bench/ops/silu.py").write_text(source)
    table = package / "_core/suites/ops.py"
    table.write_text(table.read_text().replace("_TABLE = (", f"_TABLE = ({entry},"))
    environment = os.environ | {"PYTHONPATH": str(ROOT / "kernels"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert re.search(r"^silu +fn\(x\[M,W\]\) +width$", done.stdout, re.MULTILINE), done.stderr
    assert done.stdout.splitlines()[-3:] == [
        "same True True",
        "differs True True",
        "same False True",
    ]
