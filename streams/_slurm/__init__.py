"""The accounting rules for Slurm, free of I/O and clocks."""
