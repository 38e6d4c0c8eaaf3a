"""Checks on the native code that need compilers or emulators: `python tests/native/check.py`.

docs/architecture.md says what each shows. Builds go to build/native and are reused.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CSRC, BUILD = ROOT / "csrc", ROOT / "build" / "native"
CPU_KERNELS = [CSRC / "cpu" / name for name in ("kernels.cpp", "soft_kernels.cpp")]
KERNEL_TESTS = [
    f"tests/test_{name}.py"
    for name in (
        "shapes",
        "values",
        "linear",
        "bad_input",
        "one_read",
        "in_place",
        "routes",
        "sampled",
        "deciding_passes",
        "soft_kernels",
    )
]
CMAKE = [
    "-GNinja",
    f"-DPython_EXECUTABLE={sys.executable}",
    f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
]
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]

# Faults planted in a copy of the CUDA source, and what must then be reported.
FAULTS = {
    "tail": (
        "reduce.cuh",
        "last < share.width ? from[last]",
        "last < share.width + 2 ? from[last]",
        "heap-buffer-overflow",
    ),
    "barrier": ("threads.cuh", "__syncthreads();  // every warp has written", "", "AssertionError"),
}


def run(*command, check=True, **options):
    options = {"cwd": ROOT, "text": True} | options
    return subprocess.run([str(word) for word in command], check=check, **options)


def output(*command, **options):
    return run(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options).stdout


def build_sanitized(target, source=CSRC, parent=BUILD):
    folder = parent / f"sanitized{target}"
    output("cmake", "-S", HERE, "-B", folder, *CMAKE, f"-DCSRC={source}")
    run("cmake", "--build", folder, "--target", target, "--parallel", os.cpu_count())
    return folder


def sanitized_pytest(folder, emulate, *arguments):
    """The command and environment that run tests on the modules in `folder`."""
    libraries = [
        output("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "REJECT_OPS_TEST_MODULES": str(folder),
        "REJECT_OPS_TEST_EMULATE_CUDA": str(int(emulate)),
    }
    return [sys.executable, "-m", "pytest", "-q", "-rfE", "--capture=sys", *arguments], environment


def cpu_sanitized():
    command, environment = sanitized_pytest(
        build_sanitized("_cpu"), False, "-n2", "-k", "not reference", *KERNEL_TESTS
    )
    run(*command, env=environment)


def cuda_on_host():
    command, environment = sanitized_pytest(
        build_sanitized("_cuda"), True, "-n2", "-k", "not reference", *KERNEL_TESTS
    )
    run(*command, env=environment)


def planted_faults():
    for name, (file, good, bad, symptom) in FAULTS.items():
        source = shutil.copytree(
            CSRC, BUILD / "faulty" / "csrc", dirs_exist_ok=True, copy_function=shutil.copy
        )
        path = source / "cuda" / file
        assert good in path.read_text()
        path.write_text(path.read_text().replace(good, bad))
        folder = build_sanitized("_cuda", source, BUILD / "faulty")
        tests = "emulated and every_boundary"
        command, environment = sanitized_pytest(folder, True, "-x", "-k", tests, KERNEL_TESTS[0])
        assert symptom in output(*command, env=environment, check=False), f"missed: {name}"
        print(f"the planted {name} fault was caught: {symptom}")


def cuda_code():
    """No kernel spills registers, and those over the logits move 16 bytes at a time."""
    flags = [
        "-std=c++17",
        f"-I{CSRC}",
        "-ftz=true",
        "-Werror=all-warnings",
        CSRC / "cuda" / "backend.cu",
    ]
    for architecture in ("sm_80", "sm_90"):
        folder = BUILD / architecture
        folder.mkdir(exist_ok=True)
        report = output(
            "nvcc", *flags, f"-arch={architecture}", "-cubin", "-Xptxas=-v", "--keep", cwd=folder
        )
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, report
        wide = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)"
        kernels = [
            k
            for k in (folder / "backend.ptx").read_text().split(".entry ")[1:]
            if re.search("_rows.*Lb1E|_probabilities", k.split("(")[0])  # those for packed rows
        ]
        # Dtypes, or for probabilities compute types, times the moments of each kernel.
        assert len(kernels) == 4 * (8 + 5) + 2 * (5 + 5 + 1)
        for kernel in kernels:
            name = kernel.split("(")[0]
            assert re.search("ld" + wide, kernel), name
            assert "reduce_" in name or re.search("st" + wide, kernel), name
        print(f"{architecture}: no spills, and 128-bit accesses in all {len(kernels)} row kernels")


def unusable_nvcc():
    """`auto` then configures a CPU build and says why, and `on` fails."""
    home = BUILD / "broken"
    (home / "bin").mkdir(parents=True, exist_ok=True)
    (home / "bin" / "nvcc").write_text('#!/bin/sh\necho sm_90; echo "too old" >&2; exit 1\n')
    (home / "bin" / "nvcc").chmod(0o755)
    for change, reason in (
        ({"CUDA_HOME": home}, "too old"),
        ({"TORCH_CUDA_ARCH_LIST": 7.0}, "7.5"),
    ):
        environment = os.environ | {name: str(value) for name, value in change.items()}
        for mode in ("auto", "on"):
            command = [
                "cmake",
                "-S",
                CSRC,
                "-B",
                home / "build",
                *CMAKE,
                f"-DREJECT_OPS_CUDA={mode}",
            ]
            report = output(*command, env=environment, check=mode == "auto")
            assert reason in report and ("CMake Error" in report) == (mode == "on"), report


def older_x86():
    """The installed module, on processors without AVX-512 and without AVX."""
    for processor, best in (("Haswell", "avx2"), ("Nehalem", "baseline")):
        run(
            "qemu-x86_64",
            "-cpu",
            processor,
            sys.executable,
            HERE / "without_torch.py",
            best,
            stderr=subprocess.DEVNULL,
        )


def neon():
    """Without PyTorch, so this covers running without OpenMP too."""
    sources = [HERE / "standalone.cpp", CSRC / "cpu" / "backend.cpp", *CPU_KERNELS]
    flags = [*STRICT, "-O2", "-static", "-DREJECT_OPS_ISA=baseline"]
    run("aarch64-linux-gnu-g++", *flags, *sources, "-o", BUILD / "neon")
    run("qemu-aarch64", BUILD / "neon")


def clang():
    includes = [
        f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    ]
    check = ["clang++", *STRICT, "-fsyntax-only", "-DREJECT_OPS_ISA=baseline"]
    run(*check, *includes, *(CSRC / "cpu").glob("*.cpp"), CSRC / "cuda" / "module.cpp")
    for level in ("x86-64-v3", "x86-64-v4"):
        run(*check, f"-march={level}", *CPU_KERNELS)


CHECKS = {
    f.__name__: f
    for f in (cpu_sanitized, cuda_code, cuda_on_host, neon, clang, older_x86, unusable_nvcc)
}


def timed(name):
    start = time.monotonic()
    (CHECKS | {"planted_faults": planted_faults})[name]()
    print(f"{name}: ok in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checks", nargs="*", help=f"of {list(CHECKS)}, the default, and planted_faults"
    )
    BUILD.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as pool:  # most of them leave a core idle
        list(pool.map(timed, parser.parse_args().checks or CHECKS))
