#!/usr/bin/env bash
# Sets up, then lints, type-checks and tests. Arguments go to pytest. With CI=true, a skipped test fails the run.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
cd "$root"

"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/mypy"

report=$(mktemp)
trap 'rm -f "$report"' EXIT
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # the workers already fill the cores
"$venv/bin/pytest" --numprocesses 2 --junitxml "$report" "$@"
if [ "${CI:-}" = true ] && grep -q '<skipped' "$report"; then
  echo "Tests were skipped (see above), but CI must run them all." >&2
  exit 1
fi
