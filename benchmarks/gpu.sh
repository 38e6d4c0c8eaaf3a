#!/usr/bin/env bash
# With a GPU, nvcc, g++, PyTorch and the test extra's libraries: builds offline, tests, sanitises, times.
#   benchmarks/gpu.sh [FOLDER FOR RESULTS]
#   REHEARSE=1 benchmarks/gpu.sh FOLDER    no GPU or time limits: its tests skip, the CPU takes tiny shapes
# Every step runs even if one fails, and each has a time limit; together they stay within 10 minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-benchmarks/results}
mkdir -p "$out" build/gpu
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
failed=0

device=cuda sanitizer=compute-sanitizer layer=4096x4096x128256 soft=4096x32000 logits=() limited=1
if [[ ${REHEARSE:-} ]]; then
  device=cpu sanitizer= layer=16x16x2048 soft=16x256 logits=(--shapes 16x257) limited=0
fi

step() {  # name, seconds, command
  timeout "$((limited * $2))" "${@:3}" >"$out/gpu_$1.log" 2>&1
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
import os, sysconfig, torch
capability = (8, 0) if os.getenv("REHEARSE") else torch.cuda.get_device_capability()
print(sysconfig.get_config_var("EXT_SUFFIX"), "sm_%d%d" % capability,
      "-I" + sysconfig.get_path("include"), "-I" + torch.__path__[0] + "/include")')
  local flags="-std=c++17 -O3 -Icsrc $includes"
  local sets=(baseline:x86-64 avx2:x86-64-v3 avx512:x86-64-v4)
  [[ $(uname -m) == x86_64 ]] || sets=(baseline:native)
  for isa in "${sets[@]}"; do
    for file in kernels soft_kernels; do
      g++ $flags -fPIC -march=${isa#*:} -DREJECT_OPS_ISA=${isa%:*} -c csrc/cpu/$file.cpp -o build/gpu/${file}_${isa%:*}.o &
    done
  done
  nvcc $flags -ftz=true --split-compile=0 -arch="$architecture" -shared -Xcompiler=-fPIC,-fvisibility=hidden \
    csrc/cuda/backend.cu csrc/cuda/module.cpp -o "reject_ops/_cuda$suffix"
  wait
  g++ $flags -fPIC -fvisibility=hidden -shared csrc/cpu/backend.cpp csrc/cpu/module.cpp \
    build/gpu/*.o -ldl -o "reject_ops/_cpu$suffix"
}
export -f build

step build 120 bash -c build || exit 1
step self_check 60 python -m reject_ops || failed=1
tests=(python -m pytest -q -rfE -p no:cacheprovider)
step large 150 "${tests[@]}" tests/test_shapes.py -m slow -k cuda &
large=$!
step sanitizer 150 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 sanitizer=$sanitizer bash -c '
  for tool in memcheck racecheck; do
    ${sanitizer:+$sanitizer --tool $tool --error-exitcode 1} "$@" || exit
  done' - "${tests[@]}" tests/test_shapes.py -k "cuda and (widths or long_rows)" &
sanitized=$!
step tests 150 "${tests[@]}" -n auto --maxprocesses 8 -k "(cuda or tensors_device) and not around_compile" || failed=1
wait $large || failed=1
wait $sanitized || failed=1

benchmark() {  # name, seconds, options
  step "$1" "$2" python "benchmarks/$1.py" --device $device --save "$out/gpu_$1.json" "${@:3}" || failed=1
}
benchmark loss 80 --phis ce "${logits[@]}"
benchmark soft_targets 40 --phis ce --shapes $soft
benchmark in_place 40 --dtypes bfloat16 "${logits[@]}"
benchmark linear 70 --dtypes bfloat16 --shapes $layer
benchmark sampled 40 --dtypes bfloat16 --cases flat:$layer
exit $failed
