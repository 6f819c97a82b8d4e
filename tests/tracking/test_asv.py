import json
import re
import sysconfig

import pytest
from tiny_project import break_invariance, make_project, python


def test_the_version_follows_the_measurement_and_not_the_kernels(tmp_path):
    environment = make_project(tmp_path) | {"PYTHONPATH": "src:benchmarks"}
    code = "import sys, asv_suite.cases as c; assert 'torch' not in sys.modules; print(c.VERSION)"
    versions = [python(tmp_path, environment, "-c", code).stdout]

    def changes(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1))
        versions.append(python(tmp_path, environment, "-c", code).stdout)
        return versions[-1] != versions[-2]

    assert not changes("kernels/samebits_kernels/portable/__init__.py", "\nfrom ", "\nx = 1\nfrom ")
    assert not changes("src/samebits/_base/draws.py", "\nimport ", "\n# a comment\nimport ")
    assert not changes("benchmarks/suite.toml", '"torch", ', "")
    assert changes("src/samebits/_base/draws.py", "\nimport ", "\nx = 1\nimport ")
    assert changes("benchmarks/suite.toml", "[1, 2, 8]", "[1, 2, 9]")


@pytest.mark.slow
def test_asv_continuous_flags_the_commit_that_breaks_invariance(tmp_path):
    environment = make_project(tmp_path)
    break_invariance(tmp_path)
    # asv builds and installs each commit itself. Only the dependencies are borrowed from here.
    config = json.loads((tmp_path / "asv.conf.json").read_text()) | {"matrix": {}}
    link = f"{{env_dir}}/lib/python{sysconfig.get_python_version()}/site-packages/borrowed.pth"
    borrow = f"open('{link}', 'w').write('{sysconfig.get_path('purelib')}')"
    config["install_command"].append(f'python -c "{borrow}"')
    (tmp_path / "asv.conf.json").write_text(json.dumps(config))

    def asv(*arguments, check=True):
        return python(tmp_path, environment, "-m", "asv", *arguments, check=check)

    asv("machine", "--yes")
    done = asv("continuous", "-e", "--bench", "Bits.track_differing", "HEAD^", "HEAD", check=False)
    worse = re.findall(r"\| \+ .*?(track_\w+)\('rmsnorm/(\w+)/", done.stdout)
    assert set(worse) == {(f"track_differing_{n}", "portable") for n in ("checks", "share")}, (
        done.stdout
    )
    assert done.returncode == 1

    asv("publish")
    found = json.loads((tmp_path / ".asv/html/regressions.json").read_text())["regressions"]
    assert found and all("rmsnorm/portable/" in name for name, *_ in found)
