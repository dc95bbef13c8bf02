"""Makes a kit, in a checkout. The rest of this package runs it, on the GPU host."""
