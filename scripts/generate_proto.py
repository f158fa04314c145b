"""Generates the Python code for proto/, or with --check fails if that code is out of date."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent.parent / "proto"


def generate(out: Path) -> None:
    sources = sorted(PROTO.rglob("*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    # protoc looks for the mypy plugins on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for options, files in [
        ([f"--python_out={out}", f"--mypy_out=quiet:{out}"], sources),
        ([f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"], services),
    ]:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *options]
        subprocess.run([*command, *files], check=True, env={**os.environ, "PATH": path})


def generated_files(folder: Path) -> dict[Path, bytes]:
    files = [*folder.rglob("*_pb2*.py"), *folder.rglob("*_pb2*.pyi")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh, stored = generated_files(Path(folder)), generated_files(PROTO)
    stale = sorted(str(name) for name in fresh | stored if fresh.get(name) != stored.get(name))
    if stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make proto`.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        generate(PROTO)
