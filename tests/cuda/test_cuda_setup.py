"""Compiling the kernels, what is said when CUDA cannot be used, and that the stand-in catches bugs."""

import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import standin
from toys import FIXTURES

import dspark

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "rust/core/src/backend/cuda/kernels"
LOAD = f"dspark.Drafter.load({str(FIXTURES / 'qwen3-markov')!r}, device='cuda')"


def python(script):
    """In a process of its own, where no library has been chosen yet."""
    script = f"import os, standin, dspark\n{script}"
    done = subprocess.run([sys.executable, "-c", script], cwd=HERE, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("architecture", [75, 80, 90, 100])
def test_real_nvrtc_compiles_every_kernel_with_no_spills(architecture):
    report = python(f"print(dspark._core.Device.compile_kernels({architecture}))")
    spills = dict(
        re.findall(r"Function properties for (\w+)\n.*?(\d+ bytes spill stores, \d+ bytes spill loads)", report)
    )
    names = [name for file in KERNELS.iterdir() for name in re.findall(r"^KERNEL (\w+)", file.read_text(), re.M)]
    assert names and {name: spills.get(name) for name in names} == dict.fromkeys(
        names, "0 bytes spill stores, 0 bytes spill loads"
    ), report
    assert "warning" not in report


@pytest.mark.parametrize(
    ("setup", "message", "unless"),
    [
        ("", "no NVIDIA driver .* install one", "cuda"),
        (
            "standin.load().standin_set(b'version', 12040); dspark._loading.cuda._LIBRARIES = ()",
            r"supports CUDA 12\.4, and 13\.0 is needed; update",
            None,
        ),
        ("standin.load(['cuda']); dspark._loading.cuda._LIBRARIES = ()", r"NVRTC .* pip install '\.\[cuda\]'", "nvrtc"),
        ("standin.load(['cuda', 'nvrtc']); dspark._loading.cuda._LIBRARIES = ()", r"cuBLAS .* pip install", "cublas"),
    ],
    ids=["no driver", "an old driver", "no NVRTC", "no cuBLAS"],
)
def test_what_is_missing_is_named_with_the_fix(tiny_folder, setup, message, unless):
    if unless and ctypes.util.find_library(unless):
        pytest.skip(f"this system has lib{unless}")
    output = python(f"{setup}\nprint(dspark.LLM({str(tiny_folder)!r}, drafter=None).device)\n{LOAD}")
    assert output.startswith("cpu\n") and re.search(f"dspark.errors.Error: .*{message}", output), output
    assert ("run on the CPU" in output) == bool(setup)


def fake_nvrtc(folder, file, major):
    """A library that gives its version, and fails to compile."""
    functions = ["CreateProgram", "GetProgramLogSize", "GetProgramLog", "GetCUBINSize", "GetCUBIN", "DestroyProgram"]
    source = f"int nvrtcVersion(int* major, int* minor) {{ return *major = {major}, *minor = 1, 0; }}"
    source += "int nvrtcCompileProgram() { return 6; }" + "".join(
        f"int nvrtc{name}() {{ return 0; }}" for name in functions
    )
    command = [standin.COMPILE[0], "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / file]
    subprocess.run(command, input=f'extern "C" {{ {source} }}', text=True, check=True)


@pytest.mark.parametrize(
    ("on_the_path", "driver", "expected"),
    [
        ({"libnvrtc.so": 11, "libnvrtc.so.11": 11}, 13000, "NVRTC 13."),
        ({"libnvrtc.so": 12, "libnvrtc.so.12": 12}, 13000, "NVRTC 13."),
        ({"libnvrtc.so": 11, "libnvrtc.so.12": 12}, 12040, "NVRTC 12."),
    ],
    ids=["pip's 13 over a system's 11", "pip's 13 over a system's 12", "12 where the driver cannot run 13"],
)
def test_the_newest_usable_nvrtc_wins(tmp_path, monkeypatch, on_the_path, driver, expected):
    for file, major in on_the_path.items():
        fake_nvrtc(tmp_path, file, major)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    # Real NVRTC refuses this architecture at once, and so says which version it is.
    output = python(f"standin.load(['cuda']).standin_set(b'version', {driver}); dspark._core.Device.compile_kernels(1)")
    assert expected in output, output


def test_a_gpu_that_is_not_there():
    with pytest.raises(dspark.Error, match="there is no cuda:99"):
        dspark.Drafter.load(FIXTURES / "qwen3-markov", device="cuda:99")


def test_exhausted_memory_is_an_error_that_loses_nothing(stand_in, tiny_folder):
    llm = dspark.LLM(tiny_folder, drafter=None, device="cuda")
    expected = llm.generate([1, 2], dspark.SamplingParams(max_tokens=2, seed=0))
    stand_in.driver.standin_set(b"memory", 0)
    try:
        (failed,) = llm.generate(list(range(100)))
        assert failed.finish_reason == "error" and "out of memory; lower kv_cache_bytes" in failed.error
    finally:
        stand_in.driver.standin_set(b"memory", 256 << 20)
    assert llm.generate([1, 2], dspark.SamplingParams(max_tokens=2, seed=0)) == expected


def test_kernels_are_cached_and_a_damaged_cache_is_replaced(stand_in, tmp_path):
    dspark.Drafter.load(FIXTURES / "qwen3-markov", device="cuda")
    newest = max(Path(os.environ["DSPARK_CACHE"]).iterdir(), key=lambda file: file.stat().st_mtime)
    (tmp_path / newest.name).write_bytes(newest.read_bytes()[:-100])
    script = f"standin.load(); os.environ['DSPARK_CACHE'] = {str(tmp_path)!r}; {{}}; print({LOAD}.num_drafts)"
    assert python(script.format("pass")) == "7\n"
    assert python(script.format("os.environ['STANDIN_PLANT'] = 'KERNEL=>cannot compile'")) == "7\n"


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        ("index < count; index += THREADS) to[index]=>index <= count; index += THREADS) to[index]", "illegal access"),
        ("__syncthreads();  // The parts are written.=>", "AssertionError"),
    ],
    ids=["an out-of-bounds write", "a missing barrier"],
)
def test_a_planted_bug_fails_the_tests(stand_in, plant, symptom):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=long",
        "-m",
        "cuda",
        f"{HERE / 'test_cuda_drafter.py'}::test_fixture",
    ]
    done = subprocess.run(command, env=os.environ | {"STANDIN_PLANT": plant}, capture_output=True, text=True)
    assert done.returncode == 1 and symptom in done.stdout + done.stderr
    assert "cannot compile" not in done.stdout
