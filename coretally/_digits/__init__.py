"""Read the jobs directory of NVIDIA DIGITS. Producers and `import` share this."""
