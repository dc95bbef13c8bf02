"""Compares what gpipe makes of a module with eager PyTorch: outputs, loss, gradients and buffers."""
