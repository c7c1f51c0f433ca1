"""Builds and loads the stand-in for the driver, which `standin.h` describes. This imports neither torch nor dspark."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
LIBRARIES = {"cuda": ["driver.cpp", "threads.cpp"], "nvrtc": ["nvrtc.cpp"], "cublas": ["cublas.cpp"]}
COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]


def build():
    """The folder of the libraries. They take the names that cudarc tries first and that torch never does."""
    sources = b"".join(file.read_bytes() for file in sorted(HERE.glob("*.*")))
    folder = HERE.parents[2] / "target" / "standin" / hashlib.sha256(sources + bytes(HERE)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # The processes that share the tests all come here as they start.
    with FileLock(folder / "lock"):
        if (folder / "built").exists():
            return folder
        checks = "-fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"
        kernels = f"{' '.join(COMPILE)} -O1 {checks} -include '{HERE}/prelude.h' kernels.cpp '{folder}/libcuda.so'"
        for name, files in LIBRARIES.items():
            options = ["-U_FORTIFY_SOURCE", f"-Wl,-soname,lib{name}.so", f'-DCOMPILE_KERNELS="{kernels}"']
            inputs = [HERE / file for file in files] + [folder / "libcuda.so"] * (name == "cublas")
            subprocess.run([*COMPILE, *options, *inputs, "-o", folder / f"lib{name}.so"], check=True)
        (folder / "built").touch()
    return folder


def load(names=tuple(LIBRARIES)):
    """Loads the libraries where cudarc will find them, and returns the driver."""
    folder = build()
    plant = hashlib.sha256(os.environ.get("STANDIN_PLANT", "").encode()).hexdigest()[:8]
    os.environ["DSPARK_CACHE"] = str(folder / f"kernels-{plant}")
    driver, *_ = (ctypes.CDLL(str(folder / f"lib{name}.so")) for name in names)
    driver.standin_count.restype = driver.standin_allocated.restype = ctypes.c_long
    driver.standin_set.argtypes = [ctypes.c_char_p, ctypes.c_long]
    return driver
