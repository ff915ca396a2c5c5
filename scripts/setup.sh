#!/usr/bin/env bash
# Makes the virtual environment, .venv or $MEGATTN_VENV, and installs megattn in it. Does nothing when it is up to date.
# $PYTHON chooses the interpreter. The other scripts source this one, and then use $root and $venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MEGATTN_VENV:-$root/.venv}
case $venv in /*) ;; *) venv=$PWD/$venv ;; esac

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

has_xla_wheels() {
  "$1" -c '
import platform, sys
system, (libc, version) = (sys.platform, platform.machine()), platform.libc_ver()
fits = system == ("linux", "x86_64") and libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 31]
sys.exit(not (fits and (3, 11) <= sys.version_info[:2] <= (3, 13)))' 2>/dev/null
}

find_python() {
  local check python
  for check in has_xla_wheels is_supported; do
    for python in ${PYTHON:+"$PYTHON"} python3 python3.11 python3.12 python3.13 python3.14 python; do
      if $check "$python"; then echo "$python"; return; fi
      [ -z "${PYTHON:-}" ] || break
    done
  done
  echo "megattn needs Python 3.11 or newer${PYTHON:+, which $PYTHON is not}: install one, or name it in \$PYTHON" >&2
  return 1
}

if [ ! -x "$venv/bin/pip" ]; then
  python=$(find_python)
  "$python" -m venv "$venv"
fi

extras=hf,dev
if has_xla_wheels "$venv/bin/python"; then extras=xla,$extras; fi
stamp="$root $extras $(cat "$root/setup.cfg" "$root/pyproject.toml" | cksum)"
if [ "$(cat "$venv/.megattn-installed" 2>/dev/null)" != "$stamp" ]; then
  echo "Installing megattn[$extras] in $venv. The first time takes a few minutes." >&2
  (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".[$extras]")
  echo "$stamp" >"$venv/.megattn-installed"
fi
