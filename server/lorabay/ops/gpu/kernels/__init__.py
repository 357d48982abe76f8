"""The Triton kernels. `lorabay/ops/reference.py` states the arithmetic of each op.

Whatever changes between steps, ranks included, is read from memory. So no request compiles
anything, and a CUDA graph stays valid whichever adapters are loaded.
"""
