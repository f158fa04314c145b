"""The `lockstep` command: settings, model download, devices and supervision."""
