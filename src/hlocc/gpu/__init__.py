"""GPU schedules: kernels for blocks of threads, and the launches that run a whole program."""
