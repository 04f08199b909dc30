"""Generic utilities: filesystem, hashing, resources, JIT compilation, redaction and progress."""
