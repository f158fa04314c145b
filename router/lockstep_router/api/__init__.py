"""The public APIs. Each translates to a `Request`, and from a stream of `Output`."""
