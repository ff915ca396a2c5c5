#!/usr/bin/env bash
# Runs a trainer on every host of a Cloud TPU. The project and the zone come from gcloud's settings.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

usage() {
  cat >&2 <<'END'
usage: scripts/pod.sh TPU[,TPU...] ACTION       name one TPU for each slice
  start CONFIG [key=value ...]   copy this checkout to the hosts, set up, and train or resume in the background
  status                         say what each host's trainer is doing, and show the log of any that died
  log                            show the end of each host's log
  stop [SECONDS]                 save a checkpoint and end the run, which is killed after SECONDS (default: 600)
  run COMMAND                    run a shell command on each host
END
  exit 2
}

fail() { echo "pod.sh: $*" >&2; exit 1; }

[ $# -ge 2 ] || usage
IFS=, read -ra tpus <<<"$1"
action=$2
shift 2
command -v gcloud >/dev/null || fail "gcloud is missing: install the Google Cloud CLI"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Calls a function with each TPU, all at once, and fails at the end if any call failed.
for_each_tpu() {
  local function=$1 tpu calls=() call failed=0
  shift
  for tpu in "${tpus[@]}"; do
    "$function" "$tpu" "$@" &
    calls+=($!)
  done
  for call in "${calls[@]}"; do wait "$call" || failed=$?; done
  return $failed
}

# The flags bound the wait for a host that is gone.
ssh_to() {
  gcloud compute tpus tpu-vm ssh "$1" --worker=all \
    --ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=15 --command "$2"
}
copy_to() { gcloud compute tpus tpu-vm scp --worker=all "$scratch/megattn.tgz" "$1:megattn.tgz"; }

# Runs a function of pod_host.sh on the hosts of one TPU. That file travels in the command, so that the hosts need none.
call_on() { ssh_to "$1" "$(cat "$root/scripts/pod_host.sh")"$'\n'"$(printf '%q ' "${@:2}")"; }
on_hosts() { for_each_tpu call_on "$@"; }

pack_checkout() {
  local file
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    while IFS= read -rd '' file; do if [ -e "$root/$file" ]; then printf '%s\0' "$file"; fi; done |
    tar -czf "$scratch/megattn.tgz" -C "$root" --null -T -
}

describe() { gcloud compute tpus tpu-vm describe "$1" --format="value($2)"; }

start() {
  local tpu state addresses topology stack=${MEGATTN_STACK:-xla}
  local settings=("MEGATTN_STACK=$stack" ${PYTHON:+"PYTHON=$PYTHON"})
  if [ "$stack" = torch-tpu ] && [ ${#tpus[@]} -gt 1 ]; then fail "TorchTPU runs on one slice: name one TPU"; fi
  for tpu in "${tpus[@]}"; do # one at a time, because gcloud's first call may create a key
    state=$(describe "$tpu" state)
    [ "$state" = READY ] || fail "$tpu is $state: wait until it is READY, or create it again if it was preempted"
    call_on "$tpu" refuse_if_running
  done
  if [ "$stack" = torch-tpu ]; then
    addresses=$(describe "$tpu" 'networkEndpoints[].ipAddress')
    topology=$(describe "$tpu" acceleratorConfig.topology)
    [[ $topology == *x*x* ]] || topology=${topology}x1
    [[ $addresses != *";"* ]] || settings+=("TPU_WORKER_HOSTNAMES=${addresses//;/,}" "TORCH_TPU_TOPOLOGY=${topology//x/,}")
  fi
  pack_checkout
  for_each_tpu copy_to
  # Every host is set up before any trainer starts, because the first to open the TPU times out waiting for the rest.
  on_hosts set_up "${settings[@]}" || fail "set-up failed on the hosts above, so no trainer was started"
  on_hosts launch "$(date +%s)-$$" "${settings[@]}" -- "$@" || abandon "the trainer was not started on every host"
  watch
}

# Waits for the first step. Until then, a host may still find a fault in the config, the data or the TPU.
watch() {
  local states deadline=$((SECONDS + 900))
  echo "Waiting for the first step. The run goes on if you press Ctrl-C." >&2
  while [ $SECONDS -lt $deadline ]; do
    states=$(on_hosts state 2>"$scratch/errors") || { cat "$scratch/errors" >&2; fail "a host does not answer: try status"; }
    if grep -q '^died' <<<"$states"; then
      on_hosts report >&2 || true
      abandon "a trainer died: its log is above"
    elif grep -q '^training' <<<"$states" || ! grep -q '^starting' <<<"$states"; then
      on_hosts report
      return
    fi
    sleep 2
  done
  echo "No trainer has died, and none has finished a step yet. Follow them with status and log." >&2
}

# The other hosts would hold their chips while they wait for the missing one.
abandon() {
  on_hosts stop 30 >&2 || true
  fail "$1. The other hosts were stopped."
}

case $action:$# in
start:[1-9]*) start "$@" ;;
status:0) on_hosts report ;;
log:0) on_hosts show_log ;;
stop:[01])
  [[ ${1:-600} =~ ^[0-9]+$ ]] || fail "stop takes a whole number of seconds, not $1"
  on_hosts stop "${1:-600}"
  ;;
run:1) for_each_tpu ssh_to "$1" ;;
*) usage ;;
esac
