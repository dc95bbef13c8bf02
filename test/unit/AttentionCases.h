// Attention's cases, and their results by a plain softmax in double precision.

#pragma once

#include "gpipe/program.h"

#include <array>
#include <functional>
#include <random>
#include <string>
#include <vector>

namespace gpipe::attention_cases {

using Values = std::vector<double>;
using Bytes = std::vector<std::byte>;

/// `Packed` has q, k and v side by side in the rows of one projection. `Odd` aligns nothing.
enum class Layout : uint8_t { ByPosition, ByHead, Packed, Odd };

/// The axes, beside the keys, along which a bias varies.
enum BiasAxes : uint8_t { Samples = 1, Heads = 2, Queries = 4 };

struct Case {
  gpipe_type type = GPIPE_F32;
  gpipe_int samples = 2, heads = 2, keyHeads = heads, queries = 24, keys = queries;
  gpipe_int depth = 16, valueDepth = depth;
  bool causal = false, safe = false, biased = false;
  int biasAxes = Samples | Queries;
  /// If not 0, the bias has this at a third of its places, and with `masksRows` in whole rows too.
  float mask = 0;
  bool masksRows = false;
  /// Added to the whole bias.
  float biasLevel = 0;
  Layout layout = Layout::ByPosition;
  bool trains = true;

  /// If not 0, how many keys a query sees before its own, and unless `causal` after it.
  gpipe_int window = 0;
  /// If not 0, a mask has this before and after each sample's keys, and outside the structure.
  float hiding = 0;
  /// Whether that mask also hides keys between others, and biases those that it shows.
  bool hasHoles = false;
  bool segmented = false, drops = false, trainsBias = false, isRelative = false;
  bool packsQueries = false, packsKeys = false;
  int fills = 0;
  float cap = 0;
  unsigned seed = 7;
};

std::string describe(const Case &c);
/// Gives `c` masks and the like at random.
Case withStructure(Case c, std::mt19937 &random);

struct Problem {
  explicit Problem(const Case &c);

  gpipe_type type;
  gpipe_attention a{};
  Values q, k, v, bias, mask, outputGrad;
  std::vector<int64_t> segments;
  std::vector<uint32_t> dropoutKeys;
  std::vector<gpipe_span> querySpans, keySpans;

private:
  Values draw(gpipe_type as, gpipe_int count);
  void drawBias(const Case &c);
  void drawMask(const Case &c);
  std::vector<gpipe_span> drawSpans(gpipe_int length);

  std::mt19937 random;
};

/// The output, and the gradients of q, k, v and the bias.
using Results = std::array<Values, 5>;

/// Runs a routine on copies of `buffers`, and copies back what it writes.
using Execute = std::function<void(const gpipe_routine &, std::vector<Bytes> &buffers)>;

/// Runs the forward pass and, if it trains, the backward pass.
Results run(const Problem &p, const Execute &execute);
/// With `silencesMaskedRows`, a row that its bias masks wholly passes no gradient, as through
/// cuDNN.
void expectPlainResults(const Results &actual, const Problem &p, bool silencesMaskedRows = false);

} // namespace gpipe::attention_cases
