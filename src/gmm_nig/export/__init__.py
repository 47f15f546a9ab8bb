"""All that only an exported graph needs."""

from . import primitives  # noqa: F401  # which puts them in place
