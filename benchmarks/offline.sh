#!/usr/bin/env bash
# Runs the accelerator tests and benchmarks from a bare checkout, on a host that has no network.
# `make offline-bundle` first puts what such a host lacks into wheels/.
# Usage: benchmarks/offline.sh RESULTS [PART...]. Each part writes RESULTS/PART.log as it goes.
set -uo pipefail
results=$(realpath -m "${1:?name a folder for the results}")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
parts=("${@:-tests sweep experts training}")

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
"$python" -m pip install --quiet --no-index --find-links wheels --no-deps --target "$packages" wheels/*.whl . || exit
export PYTHONPATH=$packages PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

mkdir -p "$results"
failed=0
for part in ${parts[*]}; do
  command=(-m benchmarks.accelerator "$part")
  [ "$part" = tests ] && command=(-m pytest tests/accelerator --numprocesses auto --maxprocesses 8)
  start=$SECONDS
  timeout "${PART_SECONDS:-180}" "$python" "${command[@]}" 2>&1 | tee "$results/$part.log"
  status=$?
  echo "$part: exit status $status after $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  ((status == 0)) || failed=1
done
exit $failed
