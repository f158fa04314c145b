"""The CPU back end: C++ kernels, chosen at run time by instruction set."""
