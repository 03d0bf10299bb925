#!/usr/bin/env bash
# Builds, tests and times the CUDA kernels on a machine with a GPU and no network.
#
#   benchmarks/gpu_check.sh FOLDER               writes logs, summary.json and times.json there
#   DEVICE=cpu benchmarks/gpu_check.sh FOLDER    rehearses it, testing the emulated kernels
#
# Needs torch, setuptools, pybind11, ninja, nvcc, pytest, hypothesis, numpy and scipy. The build and
# the tests have time limits, and the timing takes what is left of eight minutes.
set -u
mkdir -p "${1:?usage: gpu_check.sh FOLDER}"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
device=${DEVICE:-cuda}
backend=$([ "$device" = cuda ] && echo cuda || echo emulated)
unset DISEN_OPS_DATA
summary= failed=0

stage() { # name, time limit, command
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  timeout "$limit" "$@" >"$out/$name.log" 2>&1
  local status=$?
  summary+="${summary:+, }\"$name\": {\"status\": $status, \"seconds\": $((SECONDS - start))}"
  echo "{$summary}" >"$out/summary.json"
  echo "== $name: status $status after $((SECONDS - start)) s"
  tail -n 20 "$out/$name.log"
  [ $status = 0 ] || failed=1
  return $status
}

tests=(python -m pytest -q -p no:cacheprovider --tb=short)
for name in guarantees cuda propagate masked_propagate intent_aggregate intent_attention info_nce \
  affinity_walk intra_domain_loss inter_domain_loss topk dccf disco; do
  tests+=("tests/test_$name.py")
done

FORCE_CUDA=1 stage build 180 python -m pip install --no-index --no-build-isolation --no-deps -e . || exit 1
stage parity 120 "${tests[@]}" -k "$backend and not planted"
if [ "$device" = cuda ]; then
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer || echo compute-sanitizer)
  for tool in memcheck racecheck; do
    # Torch's allocator would hide an overrun inside its large blocks.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage $tool 45 "$sanitizer" --tool $tool --error-exitcode 1 \
      --kernel-name kns=disen python -c \
      'from disen_ops.selfcheck import relative_errors as e; assert max(e("cuda").values()) < 1e-4'
  done
fi
left=$((470 - SECONDS))
stage times $left python -m benchmarks.gpu_times "$out/times.json" --device "$device" --seconds $((left - 60))
exit $failed
