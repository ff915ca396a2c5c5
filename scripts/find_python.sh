#!/usr/bin/env bash
# Prints the Python that setup.sh should use: scripts/find_python.sh FOLDER. That is $PYTHON if it is set, or else one
# on the path that can run torch_xla. If the machine could run torch_xla but has no such Python, one is fetched into
# FOLDER.
set -euo pipefail
fetched=$1
names=(python3 python3.11 python3.12 python3.13 python3.14 python)
source "$(dirname "${BASH_SOURCE[0]}")/python_checks.sh"

suits_xla() { has_xla_wheels "$1" && libpython_of "$1" >/dev/null && "$1" -c 'import ensurepip' 2>/dev/null; }

# A stock TPU VM has pip but no `venv`, and some machines have only `venv`.
fetch_with() (
  tools=$(mktemp -d) python=$1
  trap 'rm -rf "$tools"' EXIT
  echo "No Python here can run torch_xla, so Python 3.11 from conda-forge goes into $fetched." >&2
  "$python" -m pip --version &>/dev/null || { "$python" -m venv "$tools/venv" && python=$tools/venv/bin/python; } || exit
  "$python" -m pip install --quiet --disable-pip-version-check --only-binary :all: --target "$tools/packages" \
    'py-rattler~=0.30.0' &&
    PYTHONPATH=$tools/packages "$python" "$(dirname "${BASH_SOURCE[0]}")/fetch_python.py" "$fetched" &&
    touch "$fetched/.complete"
)

choose() {
  local check=$1 python
  shift
  for python; do
    if $check "$python"; then echo "$python"; exit 0; fi
  done
}

if [ -n "${PYTHON:-}" ]; then
  choose is_supported "$PYTHON"
  echo "megattn needs Python 3.11 or newer, which $PYTHON is not: name another in \$PYTHON, or leave that unset" >&2
  exit 1
fi
choose suits_xla "${names[@]}"
if [ ! -e "$fetched/.complete" ]; then
  for python in "${names[@]}"; do
    if is_xla_machine "$python"; then
      fetch_with "$python" >&2 || echo "WARNING: fetching Python from conda-forge failed." >&2
      break
    fi
  done
fi
[ ! -e "$fetched/.complete" ] || choose suits_xla "$fetched/bin/python"
choose has_xla_wheels "${names[@]}"
choose is_supported "${names[@]}"
echo "megattn needs Python 3.11 or newer: install one, or name it in \$PYTHON" >&2
exit 1
