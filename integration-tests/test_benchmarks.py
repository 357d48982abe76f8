import os
import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_fills_its_table_without_the_extension_module():
    program = "import runpy, sys; sys.modules['lorabay._native'] = None; "
    program += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    table = subprocess.check_output(
        [sys.executable, "-c", program, "--tiny"],
        env=os.environ | {"PYTHONPATH": "integration-tests", "LORABAY_KERNELS": "reference"},
        cwd=Path(__file__).parents[1],
        text=True,
    )
    measures = [line.split(" | ")[0][2:] for line in table.splitlines() if line.startswith("| ")]
    assert measures.count("PEFT with the own adapter") == 3  # it fails unless the tokens agree
    assert {"PEFT, 32 adapters", "First token", "200 registered"} < set(measures)
