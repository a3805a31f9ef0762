"""The accounting rules for NVIDIA DIGITS."""
