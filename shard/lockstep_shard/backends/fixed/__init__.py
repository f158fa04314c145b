"""Plain torch in fixed shapes: the Neuron back end, and the portable one."""
