"""The CUDA back end beside cuBLAS and transformers, on random weights of Llama 3.1 8B's shape."""
