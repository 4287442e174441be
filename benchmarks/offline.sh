#!/usr/bin/env bash
# Runs the accelerator tests and benchmarks from a bare checkout, on a host that has no network.
# `make offline-bundle` first puts what such a host lacks into wheels/.
# Usage: benchmarks/offline.sh RESULTS [PART...]. Each part writes RESULTS/PART.log as it goes.
# All of it ends within TOTAL_SECONDS. A part that is too slow is stopped, so that those after it get their turn.
set -uo pipefail
results=$(realpath -m "${1:?name a folder for the results}")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
read -ra parts <<< "${*:-experts sweep patching training tests}"

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
"$python" -m pip install --quiet --no-index --find-links wheels --no-deps --target "$packages" wheels/*.whl . || exit
export PYTHONPATH=$packages PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

mkdir -p "$results"
failed=0
left=${#parts[@]}
for part in "${parts[@]}"; do
  seconds=$((2 * (${TOTAL_SECONDS:-460} - SECONDS) / (left-- + 1)))
  command=(-m benchmarks.accelerator "$part")
  [ "$part" = tests ] && command=(-m pytest tests/accelerator --numprocesses auto --maxprocesses 8)
  start=$SECONDS
  timeout --kill-after 3 "$((seconds > 0 ? seconds : 1))" "$python" "${command[@]}" 2>&1 | tee "$results/$part.log"
  status=$?
  echo "$part: exit status $status after $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  ((status == 0)) || failed=1
done
exit $failed
