"""The CDSSL loss. This package imports only torch and `cdssl_plugin.errors`.

`terms` follows the paper's equations, and `module` computes their weighted sum. `statistics`,
`kernels` and `linalg` implement the quantities in those equations efficiently.
"""
