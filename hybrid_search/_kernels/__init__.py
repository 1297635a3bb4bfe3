"""Numba kernels: the only package that imports Numba or llvmlite, or handles raw addresses.

Its modules import nothing from the rest of `hybrid_search` except `errors`. A hash of this
package's source files therefore covers everything that a kernel can read, and serves as the key of
the compilation cache. This file imports nothing, because Numba is slow to import.

See `docs/development/kernels.md` for the memory layouts and for how to change a kernel.
"""
