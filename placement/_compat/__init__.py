"""Every use of JAX's private names, and every difference between its versions.

The rest of the package imports these modules and never `jax._src`. They import only its errors.
"""
