// Strings the compiler's steps together, from an ONNX file to a program.

#pragma once

#include <filesystem>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace gpipe {

inline constexpr int64_t kLargestBatch = 1 << 24, kMostMicroBatches = 4096, kMostRanks = 1 << 20;

/// `--lora` and the flags that go with it. Without globs there are no adapters.
struct LoraOptions {
  std::vector<std::string> globs;
  int64_t rank = 8;
  /// An adapter is scaled by alpha over the rank, or else by 1.
  std::optional<double> alpha;
  uint64_t seed = 0;
};

/// The flags of `gpipe-compile`. What is empty or 0 is left to the compiler.
struct CompileOptions {
  std::filesystem::path model, output, example, plan, emit;
  std::string target, loss, optimizer = "adamw", schedule = "auto";
  int stages = 0;
  int64_t batch = 0, microBatches = 0;
  std::vector<std::string> dimensions, freeze, unfreeze;
  std::string precision;
  bool offloadOptimizer = false;
  std::vector<std::string> constants, outputs;
  std::string pool;
  /// With several, the plans are compared, and the fastest is taken.
  std::vector<std::string> devices;
  int64_t memoryBytes = 0;
  int chunks = 0;
  std::string recompute;
  std::vector<std::string> pins, cuts;
  std::filesystem::path report, fromPlan, profile;
  std::optional<int64_t> classAxis;
  int replicas = 0;
  bool shardOptimizer = false;
  /// Of gradients between replicas.
  std::string reducePrecision;
  LoraOptions lora;
  bool library = false;
  std::filesystem::path bundle;
  /// Of a CPU program.
  std::string instructions;
};

/// Both print the plan to `out`, and throw `Error`. Files appear only if all went well.
void planModel(const CompileOptions &options, std::ostream &out);
void compileModel(const CompileOptions &options, std::ostream &out);

} // namespace gpipe
