#!/usr/bin/env bash
# Sets up, then trains with TorchTPU on every chip of this host: scripts/train_torch_tpu.sh CONFIG [key=value ...].
# On a slice with several hosts, run it on each. They then need $TPU_WORKER_HOSTNAMES and $TORCH_TPU_TOPOLOGY.
set -euo pipefail
MEGATTN_STACK=torch-tpu source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

settings=$("$venv/bin/python" -m torch.tpu.distributed)
set -a
eval "$settings"
set +a
hosts=${NNODES:-1}
# By default torchrun kills its ranks 30 seconds after SIGTERM, which may be in the middle of their save.
"$venv/bin/python" -m torch.distributed.run --nnodes "$hosts" --node-rank "$NODE_RANK" \
  --nproc-per-node $((WORLD_SIZE / hosts)) --master-addr "${MASTER_ADDR:-127.0.0.1}" \
  --master-port "${MASTER_PORT:-29500}" --shutdown-timeout 3600 -m megattn train "$@" &
launcher=$!
# torchrun exits with 1 after SIGTERM, and `megattn train` with 143.
trap 'kill -TERM $launcher; wait $launcher || true; exit 143' TERM
wait $launcher
