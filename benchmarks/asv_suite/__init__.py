"""asv runs these files, as they are now, against every commit that it measures.

So they list cases and read records with this checkout's samebits, and reach the measured commit
only through its command line.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / "src"), str(ROOT / "kernels")]
sys.path[:0] = SOURCES

# With `--python=same` asv installs nothing, and this checkout is what is measured.
BUILT = "ASV_ENV_DIR" in os.environ
