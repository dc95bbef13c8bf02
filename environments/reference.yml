# PyTorch and ONNX Runtime: the independent answers for the tests, and the benchmark's peer.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch-cpu=2.10
  - torchvision=*=cpu*
  - transformers=5.17
  - peft
  - onnx=1.21
  - onnxscript=0.5
  - onnxruntime=1.24=*cpu*
  - safetensors
  - numpy
  - scikit-learn
  - pytest
  - pytest-xdist
  - mypy
  - pip
  # PyTorch's own samples import it, and conda-forge lacks it.
  - pip: [expecttest]
