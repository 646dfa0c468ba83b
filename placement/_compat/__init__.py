"""JAX's private names, and the differences between its releases. Start with `hooks`."""
