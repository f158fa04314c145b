"""The public gRPC API, `lockstep.v1`."""
