#!/usr/bin/env bash
# Creates the virtual environment in .venv or $MEGATTN_VENV, and installs megattn in it unless it is up to date.
# $PYTHON chooses the interpreter, which find_python.sh does otherwise. The other scripts source this one, and then use
# $root, $venv and $extra.
# $MEGATTN_STACK is xla (the default), call-jax or torch-tpu. The last two append their name to the environment's
# folder, as in .venv-torch-tpu.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MEGATTN_VENV:-$root/.venv}
case $venv in /*) venv=${venv%/} ;; *) venv=$PWD/${venv%/} ;; esac
stack=${MEGATTN_STACK:-xla}
case $stack in
  xla | call-jax | torch-tpu) ;;
  *) echo "MEGATTN_STACK must be xla, call-jax or torch-tpu, not $stack" >&2; exit 1 ;;
esac

source "$root/scripts/python_checks.sh"
fetched=$venv-python
find_python() { "$root/scripts/find_python.sh" "$fetched"; }

create() {
  local python
  [ ! -x "$venv/bin/pip" ] || return 0
  python=${1:-$(find_python)}
  "$python" -m venv "$venv"
}

# Installs megattn unless it is up to date. The first argument lists the extras, and the others go to pip.
install_megattn() {
  local extras=$1 stamp
  stamp="$root $extras $(cat "$root/setup.cfg" "$root/pyproject.toml" | cksum)"
  [ "$(cat "$venv/.megattn-installed" 2>/dev/null)" != "$stamp" ] || return 0
  echo "Installing megattn[$extras] in $venv. The first time takes a few minutes." >&2
  shift
  (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" --editable ".[$extras]")
  echo "$stamp" >"$venv/.megattn-installed"
}

# Prints the extra to install for a stack. Training on a CPU and most tests need no libtpu, so an index that does not
# offer it must not stop them.
extra_for() {
  if "$venv/bin/python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("libtpu"))' ||
    "$venv/bin/python" -m pip index versions --retries 2 libtpu >/dev/null 2>&1; then
    echo "$1"
  else
    echo "WARNING: the package index offers no libtpu, so $venv goes without it." \
      "TPUs, TorchTPU, and all estimates but \`megattn check --quick\` will not work there." >&2
    echo "$1-no-libtpu"
  fi
}

if [ "$stack" != xla ] && ! has_xla_wheels "$(find_python)"; then
  echo "MEGATTN_STACK=$stack needs Linux on x86-64 and Python 3.11 to 3.13: leave it unset here" >&2
  exit 1
fi

if [ "$stack" = torch-tpu ]; then
  venv=$venv-$stack
  create
  extra=$(extra_for torch-tpu)
  install_megattn "$extra,test,test-triton" --no-compile
else
  create
  extra=
  if has_xla_wheels "$venv/bin/python"; then extra=$(extra_for xla); fi
  install_megattn "${extra:+$extra,}hf,dev"
  [ -z "$extra" ] || link_libpython "$venv"
fi

# If flax is installed, torch_xla loads torchax whenever it shards a tensor. So flax goes into a second environment,
# which sees the first one's packages through a .pth file.
if [ "$stack" = call-jax ]; then
  beneath=$venv venv=$venv-$stack
  create "$beneath/bin/python"
  packages_of "$beneath/bin/python" >"$(packages_of "$venv/bin/python")/beneath.pth"
  install_megattn "call-jax${extra#xla}" --no-compile
fi
