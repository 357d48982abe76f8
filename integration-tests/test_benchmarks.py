import os
import re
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
    rows = [line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("| ")]

    def figures(start):
        texts = (text.replace(",", "") for measure, text in rows if measure.startswith(start))
        return [list(map(float, re.findall(r"(?<![\w.])\d+(?:\.\d+)?", text))) for text in texts]

    # For each of three models: 0, 8 and 32 adapters. PEFT runs one model.
    speeds = figures("Uniform batch") + figures("Mixed traffic") + figures("PEFT,")
    assert len(speeds) == 9 + 9 + 3
    for index, (speed, share) in enumerate(speeds):
        base = speeds[index - index % 3][0]  # rounded to whole tokens, like the other
        assert (
            (speed - 0.5) / (base + 0.5) - 1e-3 < share / 100 < (speed + 0.5) / (base - 0.5) + 1e-3
        )
    own, other = figures("PEFT with the own"), figures("PEFT with the other")
    assert len(own) == 3
    for (best, _, sampled), (wrong_best, *_) in zip(own, other, strict=True):
        assert best >= max(90, wrong_best) and sampled >= 90
    for _, *times in figures("Arrivals"):
        assert 0 < times[0] <= times[1] and 0 < times[2] <= times[3]
    assert all(figure > 0 for [each] in map(figures, ("First", "200 reg")) for figure in each)
