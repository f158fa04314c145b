"""A shard: one slice of the model and its KV cache. It runs what the router says."""
