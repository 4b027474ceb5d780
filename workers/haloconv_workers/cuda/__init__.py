"""A GPU's runtime: its card, compiler and libraries, and how kernels are launched.

Only `card`, `compiler`, `cufft` and `nvcomp` import CuPy.
"""
