#!/usr/bin/env bash
# Sets up, then lints, type-checks and tests. The xla stack runs the whole suite, and the call-jax and torch-tpu stacks
# run only the tests that are specific to them. Arguments go to pytest, and with any arguments only the xla stack runs.
# --quick, as the first argument, chooses the tests that take under five minutes.
# With CI=true, a skipped test fails the run. The one exception is a package index that offers no libtpu. The run then
# ends by naming each test that needs libtpu.
set -euo pipefail
# Python compiles only the few modules that the tests import, and only once.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE
MEGATTN_STACK=xla source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
cd "$root"

scratch=$(mktemp -d)
set -m # each background job gets a process group, so that all of it can be stopped
trap 'for job in $(jobs -p); do kill -- "-$job" 2>/dev/null || true; done; rm -rf "$scratch"' EXIT
# The workers already fill the cores.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} TORCHINDUCTOR_COMPILE_THREADS=${TORCHINDUCTOR_COMPILE_THREADS:-1}
# Inductor would start a process for each vector extension to try it, and large tensors would fault in page by page.
export TORCHINDUCTOR_VEC_ISA_OK=${TORCHINDUCTOR_VEC_ISA_OK:-1} GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}

# Exports must also load in transformers 4, which one test puts in front of release 5 on its path.
export MEGATTN_TRANSFORMERS_4=$venv-transformers-4
if [ ! -d "$MEGATTN_TRANSFORMERS_4" ]; then
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$MEGATTN_TRANSFORMERS_4" \
    "transformers==4.57.*" "huggingface_hub<1" "tokenizers==0.22.*" requests
fi

# The quick tests cover most rooms, and leave out the meshes, the compilers and the larger kernel suites.
if [ "${1:-}" = --quick ]; then
  shift
  set -- tests/{bench,cli,compatibility,config,data,layers,masks,plot} tests/project/test_rooms.py \
    tests/backends/test_{conformance,interface}.py tests/checkpoint/test_{init_from,locks}.py \
    tests/estimator/test_{kernel_estimator,search,step_time}.py tests/formulas/test_mods.py \
    tests/functional/test_{bad_input,q_offset}.py tests/integrations/test_{from_transformers,hf_models,swap_nanogpt}.py \
    tests/swap/test_swap_packing.py tests/training/test_{metrics,recompute,sample}.py "$@"
fi

others=()
if [ $# -eq 0 ] && has_xla_wheels "$venv/bin/python"; then
  others=(call-jax torch-tpu)
  for other in "${others[@]}"; do
    MEGATTN_STACK=$other MEGATTN_VENV=$venv scripts/setup.sh
  done >"$scratch/install.log" 2>&1 </dev/null &
  installing=$!
elif [ $# -eq 0 ] && [ "${CI:-}" = true ]; then
  echo "CI must test every stack, which needs Linux on x86-64 and Python 3.11 to 3.13." >&2
  exit 1
fi

"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/mypy"

failed=0
"$venv/bin/pytest" --numprocesses 2 --dist worksteal --junitxml "$scratch/xla.xml" "$@" || failed=1

# Runs the tests that are marked `stacks` for the given stack, and the TPU compiler's cases for tpu7x, which needs the
# newer JAX. The ignored file has neither, and would count as skipped where torch_xla is absent.
test_stack() {
  local workers=(--numprocesses 2 --dist worksteal)
  [ "$1" != call-jax ] || workers=(--numprocesses 0) # Its few tests take less time than starting workers.
  "$venv-$1/bin/python" -m pytest "${workers[@]}" --stack "$1" --junitxml "$scratch/$1.xml" -k "stacks or tpu7x" \
    --ignore tests/backends/test_xla_bridge.py \
    tests/backends tests/doctor tests/drop_in tests/functional tests/hardware \
    tests/training/test_train_on_torch_tpu.py tests/training/test_torchrun.py \
    tests/launch/test_torch_tpu_script.py tests/pallas/test_tpu_compiler.py
}

if [ ${#others[@]} -gt 0 ]; then
  wait "$installing" || { cat "$scratch/install.log" >&2; exit 1; }
  running=()
  for other in "${others[@]}"; do
    test_stack "$other" >"$scratch/$other.log" 2>&1 </dev/null &
    running+=($!)
  done
  for place in "${!others[@]}"; do
    wait "${running[place]}" || failed=1
    echo "The stack ${others[place]}:"
    cat "$scratch/${others[place]}.log"
  done
  grep -q 'classname="tests.pallas.test_tpu_compiler"' "$scratch/torch-tpu.xml" || { echo "No tpu7x case ran." >&2; failed=1; }
fi

"$venv/bin/python" scripts/report_skips.py "$extra" "$scratch"/*.xml || failed=1
exit $failed
