"""Running programs on an NVIDIA GPU, through cuda-bindings."""
