#!/usr/bin/env bash
# Runs one trainer process on every host of a Cloud TPU. The project and the zone come from gcloud's settings.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

usage() {
  cat >&2 <<'END'
usage: scripts/pod.sh TPU[,TPU...] ACTION       name one TPU for each slice
  start CONFIG [key=value ...]   copy this checkout to the hosts, set up, and train or resume in the background
  log                            show the end of each host's log
  stop                           save a checkpoint, and wait until the run has ended
  run COMMAND                    run a shell command on each host
END
  exit 2
}

[ $# -ge 2 ] || usage
IFS=, read -ra tpus <<<"$1"
action=$2
shift 2
command -v gcloud >/dev/null || { echo "pod.sh needs gcloud: install the Google Cloud CLI" >&2; exit 1; }

on_hosts() {
  local tpu
  for tpu in "${tpus[@]}"; do gcloud compute tpus tpu-vm ssh "$tpu" --worker=all --command "$1"; done
}

# This command succeeds only if no trainer is running, because a trainer holds the lock for as long as it lives.
# Checking the lock ensures that we never signal a stale process id from before a restart.
idle='flock --nonblock megattn.lock true'

copy_checkout() {
  local tpu file
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    while IFS= read -rd '' file; do if [ -e "$root/$file" ]; then printf '%s\0' "$file"; fi; done |
    tar -czf "$scratch/megattn.tgz" -C "$root" --null -T -
  for tpu in "${tpus[@]}"; do gcloud compute tpus tpu-vm scp --worker=all "$scratch/megattn.tgz" "$tpu:megattn.tgz"; done
}

start() {
  on_hosts "$idle || { echo 'megattn is already running: stop it first' >&2; exit 1; }"
  copy_checkout
  # Every host is set up before any trainer starts, because the first to open the TPU times out waiting for the rest.
  on_hosts 'mkdir -p megattn && tar -xzf megattn.tgz -C megattn && cd megattn &&
    scripts/setup.sh && .venv/bin/pip install --quiet gcsfs'
  on_hosts "cd megattn || exit
    PJRT_DEVICE=TPU PYTHONUNBUFFERED=1 nohup flock --no-fork ../megattn.lock scripts/train.sh $(printf '%q ' "$@") \
      </dev/null >>../megattn.log 2>&1 &
    echo \$! >../megattn.pid"
}

case $action:$# in
start:[1-9]*) start "$@" ;;
log:0) on_hosts 'tail -n 20 megattn.log' ;;
stop:0)
  on_hosts "$idle || kill -TERM \$(cat megattn.pid) || $idle"
  on_hosts 'flock megattn.lock true'
  ;;
run:1) on_hosts "$1" ;;
*) usage ;;
esac
