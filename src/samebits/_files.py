"""Reading the files that users write."""

from pathlib import Path

from samebits._errors import UsageError


def read_text(path: Path, limit_mib: int = 1) -> str:
    try:
        if path.stat().st_size > limit_mib * 2**20:
            raise UsageError(f"{path} is larger than the limit of {limit_mib} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:  # as in UTF-16 without a byte-order mark, which decodes without error
            raise UnicodeError
        return text
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
