"""Reading the files that users write."""

from pathlib import Path

from samebits._errors import UsageError


def read_text(path: Path, limit_mib: int = 1) -> str:
    try:
        if path.stat().st_size > limit_mib * 2**20:
            raise UsageError(f"{path} is larger than the limit of {limit_mib} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
