#!/usr/bin/env bash
# Sets up, then trains: scripts/train.sh [CONFIG] [key=value ...]. The default config is configs/tiny.yaml.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

if [ $# -eq 0 ] || [[ $1 == *=* && ! -f $1 ]]; then set -- "$root/configs/tiny.yaml" "$@"; fi
exec "$venv/bin/megattn" train "$@"
