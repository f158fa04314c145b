"""The messages that Lockstep's processes and clients exchange."""

# Here too, beside pyproject.toml, so that a checkout runs without being installed.
VERSION = "0.1.0"
