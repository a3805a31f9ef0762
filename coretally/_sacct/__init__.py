"""Cut sacct output into rows and chunks. What the values mean is left to `streams._slurm`."""
