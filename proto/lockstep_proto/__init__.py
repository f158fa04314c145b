"""The messages that Lockstep's processes and clients exchange."""
