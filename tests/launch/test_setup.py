"""scripts/setup.sh on a machine like a stock TPU VM, whose only Python is too old."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytest.importorskip("torch_xla")
ROOT = Path(__file__).parents[2]
TOOLS = ["bash", "dirname", "cat", "cksum", "mktemp", "rm", "touch", "ln", "mkdir"]


@pytest.fixture
def machine(tmp_path):
    """Returns a function that runs shell commands, with a `python3` on the path that claims to be 3.10."""
    (tmp_path / "bin").mkdir()
    for tool in TOOLS:
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    (tmp_path / "bin/python3").write_text(f"""#!/usr/bin/env bash
        if [ "$1" = -c ]; then set -- -c "import sys; sys.version_info = (3, 10, 12); exec(sys.argv[1])" "$2"; fi
        exec "{sys.executable}" "$@"\n""")
    (tmp_path / "bin/python3").chmod(0o755)

    def run(commands, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MEGATTN"))}
        environment |= {"PATH": str(tmp_path / "bin"), "MEGATTN_VENV": str(tmp_path / "venv"), **settings}
        return subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_a_python_is_fetched_once_and_torch_xla_imports_in_it(machine, tmp_path):
    """The new environment borrows this one's packages, which saves installing gigabytes again."""
    found = machine(f"{ROOT}/scripts/find_python.sh {tmp_path}/venv-python")
    assert found.stdout == f"{tmp_path}/venv-python/bin/python\n", found.stderr
    again = machine(f"{ROOT}/scripts/find_python.sh {tmp_path}/venv-python")
    assert (again.stdout, again.stderr) == (found.stdout, "")
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the fetched Python 3.11 cannot load this environment's extension modules")

    subprocess.run([found.stdout.strip(), "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    own, borrowed = tmp_path / "venv/lib/python3.11/site-packages", Path(sysconfig.get_path("purelib"))
    shutil.copytree(borrowed / "torch_xla", own / "torch_xla", ignore=shutil.ignore_patterns("libpython*"))
    for library in borrowed.glob("_XLAC*.so"):
        (own / library.name).symlink_to(library)
    (own / "borrowed.pth").write_text(f"{borrowed}\n")
    linked = machine(f"source {ROOT}/scripts/python_checks.sh; link_libpython {tmp_path}/venv")
    assert (linked.returncode, linked.stderr) == (0, "")
    loaded = machine("venv/bin/python -c \"import torch_xla; print(open('/proc/self/maps').read())\"")
    assert f"{tmp_path}/venv-python/lib/libpython3.11.so.1.0" in loaded.stdout, loaded.stderr


def test_a_named_python_that_is_too_old_is_refused(machine, tmp_path):
    done = machine(f"{ROOT}/scripts/setup.sh", PYTHON="python3")
    assert done.returncode == 1 and "Python 3.11 or newer, which python3 is not" in done.stderr
    assert not list(tmp_path.glob("venv*"))


def test_a_fetch_that_fails_ends_in_advice(machine):
    done = machine(f"{ROOT}/scripts/setup.sh", PIP_NO_INDEX="1", PIP_FIND_LINKS="")
    assert done.returncode == 1 and "fetching Python from conda-forge failed" in done.stderr
    assert "name it in $PYTHON" in done.stderr
