"""CI names each test that did not run, and excuses only those that need a libtpu that cannot be installed."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/report_skips.py"))


@pytest.mark.parametrize(
    ("extra", "reason", "code"),
    [("xla-no-libtpu", SCRIPT["NO_LIBTPU"], 0), ("xla", SCRIPT["NO_LIBTPU"], 1), ("xla-no-libtpu", "needs flock", 1)],
)
def test_a_skip_is_named_and_judged(extra, reason, code, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CI", "true")
    report = tmp_path / "xla.xml"
    report.write_text(f'<s><testcase classname="a" name="b"><skipped message="{reason}"/></testcase><testcase/></s>')
    assert SCRIPT["main"](extra, str(report)) == code
    assert f"NOT RUN  xla: a::b ({reason})" in capsys.readouterr().out
