"""With `--python=same`, asv installs nothing and drops PYTHONPATH. What it should measure then is
this checkout, whichever samebits the environment holds."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

if "ASV_ENV_DIR" not in os.environ:  # set only in the environments that asv builds
    sys.path[:0] = [str(ROOT / "src"), str(ROOT / "kernels")]
