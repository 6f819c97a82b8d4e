import pytest

import samebits
from samebits._core.gpus import GPUS
from triton_testing import EMULATED, this_gpu


@pytest.fixture
def gpu(request):
    """Give a GPU's name: emulated if there is no real one, and skipped if that is another."""
    name = getattr(request, "param", "h100")
    if EMULATED:
        with samebits.emulate(name):
            yield name
    elif this_gpu().capability == GPUS[name]:
        yield name
    else:
        pytest.skip(f"needs an {name}")
