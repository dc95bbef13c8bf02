"""Fits the GPU cost model's coefficients to measured times, and measures the model's errors."""
