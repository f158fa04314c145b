"""What `lockstep verify` and `lockstep bench` share: transports, prompts and pacing."""
