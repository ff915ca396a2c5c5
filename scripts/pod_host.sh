# shellcheck shell=bash
# What pod.sh does on each host, in the home folder. gcloud repeats a command whose connection broke, so each of these
# functions may run twice.

# A run holds the lock for as long as it lives, so a process id from before a restart is never signalled.
is_idle() { flock --shared --nonblock megattn.lock true; }

# gcloud mixes the output of all hosts.
labelled() { sed "s/^/$(hostname): /"; }

refuse_if_running() {
  is_idle || { echo "megattn is already running: stop it first" | labelled >&2; return 1; }
}

# The arguments are settings of the environment.
set_up() {
  # A module that is gone from the checkout must not stay behind, where Python might prefer it.
  rm -rf megattn/megattn && mkdir -p megattn && tar -xzf megattn.tgz -C megattn || return
  # shellcheck disable=SC2016
  (cd megattn && env "$@" bash -c 'source scripts/setup.sh && "$venv/bin/python" -m pip install --quiet gcsfs') \
    >megattn.setup.log 2>&1 || { tail -n 20 megattn.setup.log | labelled >&2; return 1; }
  grep '^WARNING' megattn.setup.log | labelled >&2
}

# launch ID SETTING... -- ARGUMENT...
launch() (
  id=$1
  ! grep -qs "^$id " megattn.start || exit 0
  exec 9>>megattn.lock
  flock --wait 5 9 || { refuse_if_running; exit 1; }
  shift
  while [ "$1" != -- ]; do export "${1?}"; shift; done
  shift
  script=scripts/train.sh
  [ "$MEGATTN_STACK" != torch-tpu ] || script=scripts/train_torch_tpu.sh

  touch megattn.log
  rm -f megattn.exit megattn.pid
  echo "$id $(wc -c <megattn.log)" >megattn.start
  # The trainer gets a process group, so that a forced stop reaches all that it started.
  # shellcheck disable=SC2016
  PJRT_DEVICE=TPU PYTHONUNBUFFERED=1 setsid nohup bash -c \
    'cd megattn || exit; setsid "$@" & echo $! >../megattn.pid; wait $!; echo $? >../megattn.exit' \
    - "$script" "$@" </dev/null >>megattn.log 2>&1 &
  until [ -s megattn.pid ] || ! kill -0 $! 2>/dev/null; do sleep 0.05; done
)

# Prints the log since the latest start. A progress bar separates its lines with carriage returns.
latest_log() {
  local offset=0
  [ ! -e megattn.start ] || read -r _ offset <megattn.start
  [ ! -e megattn.log ] || tail -c "+$((offset + 1))" megattn.log | tr '\r' '\n'
}

show_log() { latest_log | tail -n 20 | labelled; }

# Only one host prints progress, so the others stay at "starting".
state() {
  if ! is_idle; then
    if latest_log | grep -q 'tokens/s'; then echo training; else echo "starting, or training with another host"; fi
  elif [ ! -e megattn.start ]; then
    echo "no run has been started"
  else
    case $(cat megattn.exit 2>/dev/null) in
    0) echo finished ;;
    143) echo stopped ;;
    "") echo "died with its host" ;;
    *) echo "died with exit code $(cat megattn.exit)" ;;
    esac
  fi
}

report() {
  local now
  now=$(state)
  echo "$now" | labelled
  [[ $now != died* ]] || { show_log; return 1; }
}

stop() {
  local pid
  ! is_idle || return 0
  pid=$(cat megattn.pid)
  kill -TERM "$pid" 2>/dev/null
  flock --shared --wait "$1" megattn.lock true && return
  kill -KILL -- "-$pid" "$pid" 2>/dev/null
  if flock --shared --wait 30 megattn.lock true; then
    echo "the trainer had not ended after $1 s, and was killed. Its last complete checkpoint stands."
  else
    echo "the trainer cannot be killed: restart or recreate the TPU"
  fi | labelled >&2
  return 1
}
