"""The Triton kernels. `lorabay/ops/reference.py` defines the arithmetic of each op.

Whatever changes between steps, ranks included, is read from memory. So no request triggers a
compilation, and a CUDA graph stays valid whichever adapters are loaded.
"""
