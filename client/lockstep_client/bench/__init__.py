"""`lockstep bench`: throughput and latency of a server under load."""
