"""Identify the inputs, other than data and settings, that can change a model's bytes."""

import hashlib
import platform

from llvmlite import binding

from trailvec.pipeline.cache import hash_source_code


def collect_provenance() -> dict[str, str]:
    """Return the manifest's `code`, a hash of the source, and `cpu`, the processor and its feature hash."""
    feature_hash = hashlib.sha256(binding.get_host_cpu_features().flatten().encode()).hexdigest()[:8]
    return {
        "code": hash_source_code(),
        "cpu": f"{platform.machine()} {binding.get_host_cpu_name()} {feature_hash}",
    }
