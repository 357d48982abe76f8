"""The candidates' Triton kernels. They follow the rules of `dependent_launch.py`."""
