"""`make verify-gpu`, which proves and tunes the server on a GPU. docs/verify-gpu.md describes it.

| Module | Job |
|---|---|
| `__main__`, `stages`, `process` | Run each stage's parts, as processes with time limits |
| `report`, `markdown` | Keep report.json, and write report.md |
| `bundle`, `make_bundle` | Carry packages and checkpoints to a machine without a network |
| `machine` | Measures the card |
| `kernels`, `layers`, `candidates` | Check and time today's kernels beside the candidates |
| `table` | Lists the benchmarks of the whole server |

Those up to `bundle` import only the standard library, so that any broken package is reported.
"""
