"""The earlier name of `_dispatch`, until its last importers have switched."""

import sys

from samebits_kernels import _dispatch

sys.modules[__name__] = _dispatch
