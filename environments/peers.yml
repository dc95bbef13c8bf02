# llama.cpp, which `./dev bench` compares quantised models with, and the package that writes its files.
channels: [conda-forge]
dependencies:
  - llama.cpp=*=cpu*
  - gguf
  - python=3.12
  - safetensors
