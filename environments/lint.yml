# The linters. From version 22 on, clang-tidy skips system headers, which halves its time on MLIR.
channels: [conda-forge]
dependencies:
  - clang-tools=22.1
  - clang-22 # For the built-in headers that clang-tidy needs.
  - ruff
  - shellcheck
