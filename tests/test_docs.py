"""The commands and Python snippets of the README and the guides run, and the links hold.

A `sh` or `python` block runs, and a `console` block does not. A `python` block that starts with a
file's name is that file. A `text` block after Python is all that it prints.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from diagnose_testing import Engine, write
from stand_in_server import StandIn

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_LITGPT = "set_kv_cache"  # diagnose/model/test_locate_modules.py runs that snippet


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(tmp_path_factory.mktemp("model"), "llama", "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_runs(page, engine, tmp_path):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(command, status=0):
        variables = os.environ | {"PATH": search}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, (command, done.stdout, done.stderr)
        return done.stdout

    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    for name in ("a.jsonl", "b.jsonl"):
        write(tmp_path / name, engine.lines())
    with StandIn() as server:
        text = page.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(engine.folder))
        blocks = BLOCK.findall(text.replace("localhost:8080", server.url))
        assert {kind for kind, _ in blocks} <= {"sh", "python", "text", "console"}
        program = printed = previous = ""
        for kind, body in blocks:
            if kind == "sh":
                for line in body.splitlines():
                    run(shlex.split(line, comments=True), status=int("# exits 1" in line))
            elif file := re.match(r"# (\w+\.py)\n", body):
                (tmp_path / file[1]).write_text(body)
            elif kind == "python" and NEEDS_LITGPT not in body:
                program += body
            elif (previous, kind) == ("python", "text") and "print(" in program:
                printed += body
            previous = kind
    assert run([sys.executable, "-c", program]) == printed
