#!/usr/bin/env bash
# Builds, tests, trains on and times the CUDA kernels, on a machine with a GPU and no network.
#
#   benchmarks/gpu_check.sh FOLDER               writes logs and JSON there, each as it comes
#   DEVICE=cpu benchmarks/gpu_check.sh FOLDER    rehearses it, testing the emulated kernels
#
# Needs the package's dependencies, setuptools, ninja, nvcc, pytest and hypothesis, and installs
# nothing. Without pandas it leaves out whole runs. It ends within BUDGET seconds, 480
# by default: after the build, the checks and the whole runs may each take a share of
# what is left, and the races take the rest.
set -u
mkdir -p "${1:?usage: gpu_check.sh FOLDER}"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
device=${DEVICE:-cuda} budget=${BUDGET:-480}
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1 XDG_CACHE_HOME=$out/cache
data=${DISEN_OPS_DATA:-}
unset DISEN_OPS_DATA DISEN_OPS_BACKEND
: >"$out/summary.jsonl"

left() { echo $((budget - 10 - SECONDS)); }

stage() { # name, time limit, command
  local name=$1 limit=$(($2 < $(left) ? $2 : $(left))) start=$SECONDS
  shift 2
  timeout --kill-after 2 $((limit > 0 ? limit : 1)) "$@" >"$out/$name.log" 2>&1
  local status=$?
  echo "{\"stage\": \"$name\", \"status\": $status, \"seconds\": $((SECONDS - start))}" \
    >>"$out/summary.jsonl"
  echo "== $name: status $status after $((SECONDS - start)) s"
  tail -n 20 "$out/$name.log"
  return $status
}

tests=(python -m pytest -v -p no:cacheprovider --tb=short -m "not slow" tests/ops tests/backends)
tests+=(tests/models/test_{dccf,disco}.py)
if python -c "import pandas" 2>/dev/null; then tests+=(tests/training/test_devices.py); fi
if python -c "import xdist" 2>/dev/null; then tests+=(-n auto --maxprocesses 8); fi

if [ "$device" = cuda ]; then
  export FORCE_CUDA=1
  wanted="cuda and not planted and not emulat"
else
  wanted="emulated and not planted"
fi
is_built="from disen_ops import native; assert '$device' in native.device_types"
python -c "$is_built" 2>/dev/null || stage build 180 python setup.py build_ext --inplace || exit 1
# The checks share the GPU, and the timings then have it alone.
checks=$(($(left) * 3 / 10))
stage fit $checks python -m benchmarks.gpu_fit "$out/fit.json" --device "$device" &
DISEN_OPS_EXAMPLES=8 OMP_NUM_THREADS=1 stage parity $checks "${tests[@]}" -k "$wanted" &
if [ "$device" = cuda ]; then
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer || echo compute-sanitizer)
  for tool in memcheck racecheck; do
    # Torch's allocator would hide an overrun inside its large blocks.
    DISEN_OPS_BACKEND=native PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage $tool $checks "$sanitizer" \
      --tool $tool --error-exitcode 1 --kernel-name kns=disen python -c \
      'from disen_ops.backends.selfcheck import relative_errors as e; assert max(e("cuda").values()) < 1e-4' &
  done
fi
wait
if [ "$device" = cuda ] && python -c "import pandas" 2>/dev/null; then
  DISEN_OPS_DATA=$data stage whole $(($(left) * 2 / 5)) python -m benchmarks.gpu_whole "$out/whole.json"
fi
# The races are of the kernels, whatever the first-use check made of them.
DISEN_OPS_BACKEND=native stage times "$(left)" python -m benchmarks.gpu_times "$out/times.json" \
  --device "$device" --seconds $(($(left) * 4 / 5))
! grep -qv '"status": 0,' "$out/summary.jsonl"
