"""Compiles a kernel's entry point, or loads it from Numba's cache on disk if that is intact."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

from numba.core.caching import IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps


class _CheckedFiles(IndexDataCacheFile):
    """Treats a damaged file as a missing one. Numba would raise, or run the damaged code."""

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):  # a damaged pickle can raise anything
            return dict(super()._load_index())
        return {}

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if checksum == sha256(payload + repr(key).encode()).digest():
                return pickle.loads(payload)
        return None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps(data)
        with suppress(OSError):  # a full disk only costs another compilation
            super().save(key, (sha256(payload + repr(key).encode()).digest(), payload))


def load_or_compile(entry: Callable[..., None], signature: Any, label: str) -> Any:
    """Return `entry` as a Numba cfunc. If it must be compiled, say so on standard error."""
    code: Any = CFunc(entry, (signature.args, signature.return_type), locals={}, options={})
    compile_uncached = code._compile_uncached

    def announce_and_compile() -> Any:
        with suppress(OSError):
            print(f"samebits: compiling the CPU kernel {label}, once", file=sys.stderr)
        return compile_uncached()

    code._compile_uncached = announce_and_compile
    with suppress(OSError, RuntimeError):  # no folder can take the cache
        code.enable_caching()
        code._cache._cache_file.__class__ = _CheckedFiles
    code.compile()
    return code
