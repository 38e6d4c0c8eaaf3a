#!/usr/bin/env bash
# On a machine with a GPU, nvcc, g++, PyTorch and pytest-xdist: builds offline, tests, sanitises, times.
#   benchmarks/gpu.sh [FOLDER FOR RESULTS]
# Every step runs even if one fails, and each has a time limit; together they stay within 10 minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-benchmarks/results}
mkdir -p "$out" build/gpu
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
failed=0

step() {  # name, seconds, command
  timeout "$2" "${@:3}" >"$out/gpu_$1.log" 2>&1
  local status=$?
  echo "== $1: exit $status, at $SECONDS s"
  tail -n 16 "$out/gpu_$1.log"
  return $status
}

# Without pip or CMake, which such a machine may lack. PyTorch ships pybind11's headers.
build() {
  set -e
  local includes suffix architecture
  read -r suffix architecture includes < <(python -c '
import sysconfig, torch
print(sysconfig.get_config_var("EXT_SUFFIX"), "sm_%d%d" % torch.cuda.get_device_capability(),
      "-I" + sysconfig.get_path("include"), "-I" + torch.__path__[0] + "/include")')
  local flags="-std=c++17 -O3 -Icsrc $includes"
  for isa in baseline:x86-64 avx2:x86-64-v3 avx512:x86-64-v4; do
    g++ $flags -fPIC -march=${isa#*:} -DREJECT_OPS_ISA=${isa%:*} -c csrc/cpu/kernels.cpp -o build/gpu/${isa%:*}.o &
  done
  nvcc $flags -ftz=true --split-compile=0 -arch="$architecture" -shared -Xcompiler=-fPIC,-fvisibility=hidden \
    csrc/cuda/backend.cu csrc/cuda/module.cpp -o "reject_ops/_cuda$suffix"
  wait
  g++ $flags -fPIC -fvisibility=hidden -fopenmp -shared csrc/cpu/backend.cpp csrc/cpu/module.cpp \
    build/gpu/*.o -o "reject_ops/_cpu$suffix"
}
export -f build

step build 120 bash -c build || exit 1
step self_check 60 python -m reject_ops || failed=1
tests=(python -m pytest -q -rfE -p no:cacheprovider)
step large 150 "${tests[@]}" -m slow -k cuda &
large=$!
step sanitizer 150 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 bash -c '
  for tool in memcheck racecheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 "$@" || exit
  done' - "${tests[@]}" tests/test_shapes.py -k "cuda and (widths or long_rows)" &
sanitizer=$!
step tests 150 "${tests[@]}" -n 8 -k "(cuda or tensors_device) and not around_compile" || failed=1
wait $large || failed=1
wait $sanitizer || failed=1
step loss 120 python benchmarks/loss.py --device cuda --phis ce --save "$out/gpu_loss.json" || failed=1
step in_place 40 python benchmarks/in_place.py --device cuda --dtypes bfloat16 --save "$out/gpu_in_place.json" || failed=1
step linear 70 python benchmarks/linear.py --device cuda --dtypes bfloat16 --save "$out/gpu_linear.json" || failed=1
step sampled 40 python benchmarks/sampled.py --device cuda --cases flat:4096x4096x128256 --dtypes bfloat16 --save "$out/gpu_sampled.json" || failed=1
exit $failed
