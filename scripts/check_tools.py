"""Names what is missing for the build before pip spends minutes on downloads.

It runs on the system's Python, which may be too old for the rest of the project.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig

OLDEST_PYTHON = (3, 11)


def compiles_cpp20(compiler: "list[str]") -> bool:
    command = [*compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    try:
        return not subprocess.run(command, input=b"#include <span>", capture_output=True).returncode
    except OSError:
        return False


def problems(compiler: "list[str]") -> "list[str]":
    found = []
    if sys.version_info < OLDEST_PYTHON:
        found.append("Python 3.11 or later. Name one with `make PYTHON=python3.11`.")
    if not compiles_cpp20(compiler):
        found.append(
            f"a C++20 compiler, which `{' '.join(compiler)}` is not. Run `apt-get install g++` or "
            "`xcode-select --install`, or name one with `make CXX=clang++`."
        )
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        found.append("Python's headers. Run `apt-get install python3-dev`.")
    if importlib.util.find_spec("ensurepip") is None:
        found.append("Python's venv module. Run `apt-get install python3-venv`.")
    return found


if __name__ == "__main__":
    missing = problems(sys.argv[1:])
    if missing:
        sys.exit("\n".join(f"Lockstep needs {problem}" for problem in missing))
