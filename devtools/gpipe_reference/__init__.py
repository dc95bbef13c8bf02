"""What the tests and the benchmark share: models, PyTorch's answers, and running gpipe's tools."""
