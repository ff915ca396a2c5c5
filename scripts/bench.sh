#!/usr/bin/env bash
# Compares megattn with Tokamax and Splash on their own compiler version: scripts/bench.sh [options of megattn bench].
# The peers need an environment without torch. The first run creates it in .venv-peers, or in $MEGATTN_PEERS_VENV.
# Set $PYTHON to choose the interpreter, which must be Python 3.12.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MEGATTN_PEERS_VENV:-$root/.venv-peers}
requirements=("jax[tpu]==0.12.1" "tokamax==0.0.18" "einops>=0.8.2" "matplotlib>=3.8")

is_python_312() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; }

find_python() {
  local python candidates=(python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python)
  if [ -n "${PYTHON:-}" ]; then candidates=("$PYTHON"); fi
  for python in "${candidates[@]}"; do
    if is_python_312 "$python"; then echo "$python"; return; fi
  done
  echo "The peers need Python 3.12${PYTHON:+, which $PYTHON is not}: install it, or name it in \$PYTHON" >&2
  return 1
}

if [ ! -x "$venv/bin/pip" ]; then
  python=$(find_python)
  "$python" -m venv "$venv"
elif ! is_python_312 "$venv/bin/python"; then
  echo "$venv is no Python 3.12 environment: name another folder in \$MEGATTN_PEERS_VENV" >&2
  exit 1
fi

stamp="$root ${requirements[*]}"
if [ "$(cat "$venv/.megattn-installed" 2>/dev/null)" != "$stamp" ]; then
  echo "Installing the peers in $venv. The first time takes a few minutes." >&2
  install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
  "${install[@]}" "${requirements[@]}"
  "${install[@]}" --no-deps --editable "$root"
  echo "$stamp" >"$venv/.megattn-installed"
fi
exec "$venv/bin/megattn" bench "$@"
