import json
import os
import subprocess
import sys

import pytest

from tests.accelerators.backends import needs_triton

EVERY_CASE = ["8B:1", "70B:4", "70B:8:float16"]
KERNELS = {"_embed", "_add_norm", "_rope", "_store_kv", "_merge_splits", "_sample"}
MATMULS = {"_linear", "_attention"}


@needs_triton
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (90, ["70B:4"]),
        *(
            pytest.param(each, EVERY_CASE, marks=pytest.mark.accelerators)
            for each in (80, 86, 89, 90)
        ),
    ],
)
def test_every_kernel_compiles_fits_and_multiplies_on_tensor_cores(capability, cases):
    command = [sys.executable, "-m", "tests.accelerators.compile_ahead", str(capability), *cases]
    report = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    assert {kernel["kernel"] for kernel in report["kernels"]} == KERNELS | MATMULS
    for kernel in report["kernels"]:
        assert kernel["shared"] <= report["limit"], kernel
        if kernel["kernel"] in MATMULS:
            assert {"mma.sync", "wgmma"} & set(kernel["instructions"]), kernel
            # Without it, the loads are not pipelined.
            assert "cp.async" in kernel["instructions"], kernel
    assert report["late"] == []
