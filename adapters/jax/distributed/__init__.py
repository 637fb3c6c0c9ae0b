"""A JAX job of many devices and processes."""
