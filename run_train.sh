#!/usr/bin/env bash
# Trains on this node's devices, making an environment first if there is none.
#
#   ./run_train.sh [--config FILE] [--section.key VALUE ...]
#
# Reads NPROC, NNODES, RDZV_ENDPOINT, MAX_RESTARTS and PYTHON: see --help, and docs/multi-node.md.
# Exit codes: 0 finished, 1 crashed, 2 a mistake in what it was given, 75 stopped and resumable.
set -euo pipefail

root=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
python=${PYTHON:-python3}

if ! command -v -- "$python" >/dev/null; then
    echo "error: cannot run $python. Set PYTHON to a Python of version 3.11 or newer" >&2
    exit 2
fi

# Each program takes the place of the one before, so a signal for this script reaches the launcher.
exec "$python" "$root/scripts/in_environment.py" -m torchft launch "$@"
