"""Ends scripts/test.sh by naming every test that did not run: report_skips.py EXTRA JUNIT_FILE...

In CI a skipped test is a failure, unless it needs libtpu and set-up found that the package index offers none.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from xml.etree import ElementTree

NO_LIBTPU = "libtpu is not installed"  # the reason that tests/conftest.py gives


def main(extra: str, *reports: str) -> int:
    skipped = [
        (f"{Path(report).stem}: {case.get('classname')}::{case.get('name')}", skip.get("message"))
        for report in reports
        for case in ElementTree.parse(report).iter("testcase")
        for skip in case.iter("skipped")
    ]
    for name, reason in skipped:
        print(f"NOT RUN  {name} ({reason})")
    excused = [name for name, reason in skipped if reason == NO_LIBTPU and extra.endswith("-no-libtpu")]
    if excused:
        print(
            f"WARNING: {len(excused)} tests did not run, because the package index offers no libtpu. "
            "Nothing was compiled for a TPU, no time was estimated, and TorchTPU was not tested."
        )
    if os.environ.get("CI") == "true" and len(skipped) > len(excused):
        print(f"{len(skipped) - len(excused)} tests were skipped, but CI must run them all.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
