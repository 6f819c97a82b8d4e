import pytest
from msgspec.structs import replace

from command_line import samebits
from made_records import write


@pytest.fixture
def gate(tmp_path):
    """Compares two runs by the command line. Gives the status, and the output on one line."""

    def compare(old, new, *options):
        if {made.run for made in [*old, *new]} == {"night-1"}:
            new = [replace(made, run="the-change") for made in new]
        files = write(tmp_path / "old.jsonl", *old), write(tmp_path / "new.jsonl", *new)
        status, out, _ = samebits("compare", *files, *options)
        return status, out if "--markdown" in options else " ".join(out.split())

    return compare
