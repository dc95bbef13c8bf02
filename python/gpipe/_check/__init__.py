"""Compares a compiled module with eager PyTorch: outputs, loss, gradients and buffers."""
