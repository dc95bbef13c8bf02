#include "Cases.h"

#include "formats/Error.h"
#include "formats/Half.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

namespace gpipe::runtime::test {
namespace {

/// Calls `use` with the functions that store a number as `type` and read it back.
template <typename Use>
void withCodec(gpipe_type type, Use use) {
  auto plain = [&]<typename T>(T) {
    use([](double value) { return static_cast<T>(value); }, [](T stored) { return stored; });
  };
  switch (type) {
  case GPIPE_BF16:
    return use(toBfloat16, fromBfloat16);
  case GPIPE_F16:
    return use(toFloat16, fromFloat16);
  case GPIPE_F32:
    return plain(float{});
  case GPIPE_I64:
    return plain(int64_t{});
  case GPIPE_I32:
    return plain(int32_t{});
  case GPIPE_I1:
  case GPIPE_SI8:
    return plain(int8_t{});
  case GPIPE_UI8:
    return plain(uint8_t{});
  }
}

Tensor tensorOf(gpipe_type type, gpipe_use use, const std::vector<double> &values) {
  Tensor tensor{type, use};
  withCodec(type, [&](auto encode, auto) {
    tensor.bytes.resize(values.size() * sizeof(encode(0)));
    for (size_t i = 0; i < values.size(); ++i) {
      auto stored = encode(values[i]);
      std::memcpy(&tensor.bytes[i * sizeof(stored)], &stored, sizeof(stored));
    }
  });
  return tensor;
}

/// Adds a tensor of numbers below `range` in size, and returns them as they are stored.
std::vector<double> addTensor(Case &call, Random &random, gpipe_type type, gpipe_int count,
                              gpipe_use use = GPIPE_READS, double range = 1, bool whole = false) {
  std::vector<double> values(count);
  for (double &value : values) {
    value = std::uniform_real_distribution(-range, range)(random);
    value = whole ? std::trunc(value) : value;
  }
  return call.tensors.emplace_back(tensorOf(type, use, values)).values();
}

/// The most that storing a number changes it, relative to its size.
double roundingOf(gpipe_type type) {
  if (type == GPIPE_BF16)
    return 0x1p-8;
  return type == GPIPE_F16 ? 0x1p-11 : 0x1p-24;
}

/// Sums, and the sums of their terms' sizes, which bound what float32 arithmetic may lose.
struct Sums {
  explicit Sums(size_t count) : totals(count), sizes(count) {}

  void add(gpipe_int at, double term) {
    totals[at] += term;
    sizes[at] += std::abs(term);
  }

  /// Adds the result, which starts as random numbers whether or not the routine adds to them.
  void addResult(Case &call, Random &random, gpipe_type type, bool accumulates, bool tf32 = false) {
    std::vector<double> before = addTensor(call, random, type, std::ssize(totals),
                                           accumulates ? GPIPE_UPDATES : GPIPE_WRITES);
    for (size_t i = 0; i < totals.size(); ++i) {
      add(i, accumulates ? before[i] : 0);
      call.tolerances.push_back(roundingOf(type) * std::abs(totals[i]) +
                                (tf32 ? 0x1p-9 : 4e-6) * (sizes[i] + 1));
    }
    call.expected = totals;
  }

  std::vector<double> totals, sizes;
};

gpipe_int inA(const gpipe_matmul &p, gpipe_int matrix, gpipe_int row, gpipe_int k) {
  return p.a_offset + matrix / p.batch[1] * p.a_batch_strides[0] +
         matrix % p.batch[1] * p.a_batch_strides[1] +
         (p.a_transposed ? k * p.a_leading + row : row * p.a_leading + k);
}

gpipe_int inB(const gpipe_matmul &p, gpipe_int matrix, gpipe_int k, gpipe_int column) {
  return p.b_offset + matrix / p.batch[1] * p.b_batch_strides[0] +
         matrix % p.batch[1] * p.b_batch_strides[1] +
         (p.b_transposed ? column * p.b_leading + k : k * p.b_leading + column);
}

Sums multiply(const gpipe_matmul &p, const std::vector<double> &a, const std::vector<double> &b) {
  gpipe_int matrices = p.batch[0] * p.batch[1];
  Sums sums(matrices * p.m * p.n);
  for (gpipe_int matrix = 0, at = 0; matrix < matrices; ++matrix)
    for (gpipe_int row = 0; row < p.m; ++row)
      for (gpipe_int column = 0; column < p.n; ++column, ++at)
        for (gpipe_int k = 0; k < p.k; ++k)
          sums.add(at, a[inA(p, matrix, row, k)] * b[inB(p, matrix, k, column)]);
  return sums;
}

double activate(double x, gpipe_int activation) {
  if (activation == GPIPE_GELU)
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  return x;
}

gpipe_int volumeOf(const gpipe_int *extents) { return extents[0] * extents[1] * extents[2]; }

/// Calls `visit(output, tap, input)` for each tap that falls within the image. The two pixels count
/// over all samples.
template <typename Visit>
void forEachPair(const gpipe_window &w, Visit visit) {
  for (gpipe_int output = 0; output < w.samples * volumeOf(w.output); ++output)
    for (gpipe_int tap = 0; tap < volumeOf(w.size); ++tap) {
      gpipe_int input = output / volumeOf(w.output), outputs = volumeOf(w.output);
      gpipe_int taps = volumeOf(w.size);
      bool inside = true;
      for (int i = 0; i < 3; ++i) {
        outputs /= w.output[i];
        taps /= w.size[i];
        gpipe_int at = output / outputs % w.output[i] * w.strides[i] +
                       tap / taps % w.size[i] * w.dilations[i] - w.padding[i];
        inside = inside && at >= 0 && at < w.input[i];
        input = input * w.input[i] + at;
      }
      if (inside)
        visit(output, tap, input);
    }
}

Case windowCase(gpipe_function function, const gpipe_window &w, gpipe_type type) {
  auto shape = [](const gpipe_int *extents) { return formatShape({extents, 3}); };
  return {.parameters = {.function = function, .window = w},
          .description = concat(
              "function ", function, " of type ", type, ", tf32 ", w.tf32, ": ", w.samples, " x ",
              shape(w.input), " x ", w.input_channels, " to ", w.output_channels, " in ", w.groups,
              " groups, size ", shape(w.size), ", strides ", shape(w.strides), ", dilations ",
              shape(w.dilations), ", padding ", shape(w.padding), ", maximum ", w.maximum)};
}

} // namespace

std::vector<double> Tensor::values() const {
  std::vector<double> all;
  withCodec(type, [&](auto encode, auto decode) {
    auto stored = encode(0);
    for (size_t at = 0; at < bytes.size(); at += sizeof(stored)) {
      std::memcpy(&stored, &bytes[at], sizeof(stored));
      all.push_back(decode(stored));
    }
  });
  return all;
}

gpipe_routine Case::describe(std::vector<gpipe_operand> &operands) const {
  for (const Tensor &tensor : tensors)
    operands.push_back({tensor.type, std::ssize(tensor.bytes), tensor.use});
  gpipe_routine routine = parameters;
  routine.name = description.c_str();
  routine.operands = {operands.data(), static_cast<int>(operands.size())};
  return routine;
}

testing::AssertionResult agrees(const Case &call, const Outcome &outcome) {
  std::vector<double> values = outcome.result.values();
  for (size_t i = 0; i < call.expected.size(); ++i)
    if (values[i] != call.expected[i] && !(std::isnan(values[i]) && std::isnan(call.expected[i])) &&
        !(std::abs(values[i] - call.expected[i]) <= call.tolerances[i]))
      return testing::AssertionFailure()
             << call.description << " by '" << outcome.method << "': element " << i << " is "
             << values[i] << ", not within " << call.tolerances[i] << " of " << call.expected[i];
  return testing::AssertionSuccess();
}

gpipe_int pick(Random &random, gpipe_int least, gpipe_int most) {
  return std::uniform_int_distribution(least, most)(random);
}

gpipe_matmul plainMatmul(gpipe_int m, gpipe_int n, gpipe_int k, bool aTransposed,
                         bool bTransposed) {
  return {.m = m,
          .n = n,
          .k = k,
          .batch = {1, 1},
          .a_transposed = aTransposed,
          .a_leading = aTransposed ? m : k,
          .b_transposed = bTransposed,
          .b_leading = bTransposed ? k : n};
}

gpipe_matmul randomMatmul(Random &random) {
  // Libraries have other kernels for sizes that are all multiples of eight.
  gpipe_int unit = pick(random, 0, 1) ? 8 : 1;
  auto size = [&](gpipe_int least, gpipe_int most) {
    return (pick(random, least, most) + unit - 1) / unit * unit;
  };
  gpipe_int m = size(1, 40), n = size(1, 40), k = size(1, 70), transposes = pick(random, 0, 3);
  gpipe_matmul p = plainMatmul(m, n, k, transposes & 1, transposes & 2);
  if (pick(random, 0, 1))
    return p;
  for (int level = 0; level < 2; ++level) {
    p.batch[level] = pick(random, 1, 3);
    p.a_batch_strides[level] = pick(random, 0, 2) * (m * k + size(0, 9));
    p.b_batch_strides[level] = pick(random, 0, 2) * (k * n + size(0, 9));
  }
  for (gpipe_int *field : {&p.a_offset, &p.b_offset, &p.a_leading, &p.b_leading})
    *field += size(0, 9);
  return p;
}

void setOutputExtents(gpipe_window &w) {
  for (int i = 0; i < 3; ++i)
    w.output[i] =
        (w.input[i] + 2 * w.padding[i] - (w.size[i] - 1) * w.dilations[i] - 1) / w.strides[i] + 1;
}

gpipe_window plainWindow(gpipe_int samples, gpipe_int inputs, gpipe_int outputs, gpipe_int extent,
                         gpipe_int size, gpipe_int stride) {
  gpipe_window w{.samples = samples,
                 .input_channels = inputs,
                 .output_channels = outputs,
                 .groups = 1,
                 .spatial_axes = 2,
                 .input = {1, extent, extent},
                 .size = {1, size, size},
                 .strides = {1, stride, stride},
                 .dilations = {1, 1, 1},
                 .padding = {0, size / 2, size / 2}};
  setOutputExtents(w);
  return w;
}

gpipe_window randomWindow(Random &random, gpipe_int inputs, gpipe_int outputs, gpipe_int groups) {
  gpipe_window w = plainWindow(pick(random, 1, 3), inputs, outputs, 1, 1, 1);
  w.groups = groups;
  w.spatial_axes = pick(random, 1, 3);
  for (gpipe_int i = 3 - w.spatial_axes; i < 3; ++i) {
    w.size[i] = pick(random, 1, 3);
    w.strides[i] = pick(random, 1, 3);
    w.dilations[i] = pick(random, 0, 2) ? 1 : 2;
    w.padding[i] = pick(random, 0, w.size[i] / 2);
    w.input[i] = (w.size[i] - 1) * w.dilations[i] + pick(random, 1, 12 / w.spatial_axes);
  }
  setOutputExtents(w);
  return w;
}

gpipe_window randomConvolution(Random &random) {
  // Input channels, output channels and groups.
  constexpr gpipe_int kChannels[][3] = {{3, 8, 1}, {8, 16, 1}, {5, 7, 1}, {16, 16, 2},
                                        {6, 9, 3}, {8, 8, 8},  {3, 6, 3}};
  auto [inputs, outputs, groups] = kChannels[pick(random, 0, std::ssize(kChannels) - 1)];
  return randomWindow(random, inputs, outputs, groups);
}

Case matmulCase(Random &random, const gpipe_matmul &p, gpipe_type inputs, gpipe_type result) {
  Case call{.parameters = {.function = GPIPE_MATMUL, .matmul = p},
            .description = concat(formatShape(p.batch), " x ", p.m, " x ", p.n, " x ", p.k,
                                  " from type ", inputs, " to ", result, ", transposed ",
                                  p.a_transposed, p.b_transposed, ", leading ", p.a_leading,
                                  " and ", p.b_leading, ", accumulate ", p.accumulate, ", bias ",
                                  p.bias, ", activation ", p.activation, ", tf32 ", p.tf32)};
  gpipe_int matrices = p.batch[0] * p.batch[1];
  // Both kinds of 8-bit floats hold the whole numbers below 8.
  auto addOperand = [&](gpipe_int last) {
    return addTensor(call, random, inputs, last + 1, GPIPE_READS, p.fp8 ? 8 : 1, p.fp8 != 0);
  };
  std::vector<double> a = addOperand(inA(p, matrices - 1, p.m - 1, p.k - 1));
  std::vector<double> b = addOperand(inB(p, matrices - 1, p.k - 1, p.n - 1));
  std::vector<double> bias = p.bias ? addTensor(call, random, result, p.n) : std::vector(p.n, 0.0);
  if (p.fp8)
    for (const std::vector<double> &matrix : {a, b})
      call.tensors.push_back(tensorOf(
          GPIPE_F32, GPIPE_READS, {std::max(std::ranges::max(matrix), -std::ranges::min(matrix))}));
  Sums sums = multiply(p, a, b);
  sums.addResult(call, random, result, p.accumulate, p.tf32 || p.fp8);
  // The GEMM may be rounded before the epilogue, whose slope is below 1.2.
  for (size_t i = 0; i < call.expected.size() && (p.bias || p.activation); ++i) {
    double biased = call.expected[i] + bias[i % p.n];
    call.expected[i] = activate(biased, p.activation);
    call.tolerances[i] = 1.2 * call.tolerances[i] + 2 * roundingOf(result) * std::abs(biased);
  }
  return call;
}

static std::vector<double> randomIntegers(Random &random, gpipe_int count, gpipe_int least,
                                          gpipe_int most) {
  std::vector<double> values(count);
  std::ranges::generate(values, [&] { return pick(random, least, most); });
  return values;
}

Case quantizedCase(Random &random, const gpipe_matmul &p, gpipe_type inputs, gpipe_type scaleType) {
  Case call{.parameters = {.function = GPIPE_MATMUL, .matmul = p},
            .description =
                concat(p.m, " x ", p.n, " x ", p.k, " in type ", inputs, ", transposed ",
                       p.b_transposed, ", ", p.b_bits, " bits in groups of ", p.b_group,
                       ", scales of type ", scaleType, ", zero points ", p.b_zero_points)};
  gpipe_int range = gpipe_int{1} << p.b_bits, groups = p.n * p.k / p.b_group;
  std::vector<double> a = addTensor(call, random, inputs, p.m * p.k);
  std::vector<double> codes = randomIntegers(random, p.n * p.k, 0, range - 1), bytes;
  for (size_t i = 0; i < codes.size(); i += 8 / p.b_bits)
    bytes.push_back(codes[i] + (p.b_bits == 4 ? 16 * codes[i + 1] : 0));
  call.tensors.push_back(tensorOf(GPIPE_UI8, GPIPE_READS, bytes));
  std::vector<double> scales =
      addTensor(call, random, scaleType, groups, GPIPE_READS, 1 / static_cast<double>(range));
  std::vector<double> zeroPoints(groups, static_cast<double>(range) / 2);
  if (p.b_zero_points) {
    zeroPoints = randomIntegers(random, groups, 0, range - 1);
    call.tensors.push_back(tensorOf(GPIPE_BF16, GPIPE_READS, zeroPoints));
  }
  Sums sums(p.m * p.n);
  for (gpipe_int at = 0; at < p.m * p.n; ++at)
    for (gpipe_int k = 0; k < p.k; ++k) {
      gpipe_int i = p.b_transposed ? at % p.n * p.k + k : k * p.n + at % p.n;
      sums.add(at, a[at / p.n * p.k + k] * (codes[i] - zeroPoints[i / p.b_group]) *
                       scales[i / p.b_group]);
    }
  sums.addResult(call, random, inputs, /*accumulates=*/false);
  // The matrix may be rounded to the rows' type, and those errors add up at random.
  for (size_t i = 0; i < call.tolerances.size(); ++i)
    call.tolerances[i] += 4 * roundingOf(inputs) * sums.sizes[i] / std::sqrt(p.k);
  return call;
}

Case byteMatmulCase(Random &random, const gpipe_matmul &p) {
  Case call = matmulCase(random, p, GPIPE_F32, GPIPE_F32);
  auto countOf = [&](int tensor) { return std::ssize(call.tensors[tensor].values()); };
  std::vector<double> a = randomIntegers(random, countOf(0), 0, 255);
  std::vector<double> b = randomIntegers(random, countOf(1), -128, 127);
  call.tensors = {tensorOf(GPIPE_UI8, GPIPE_READS, a), tensorOf(GPIPE_SI8, GPIPE_READS, b),
                  tensorOf(GPIPE_I32, GPIPE_WRITES, randomIntegers(random, countOf(2), 1, 9))};
  call.expected = multiply(p, a, b).totals;
  call.tolerances.assign(call.expected.size(), 0);
  return call;
}

Case convolutionCase(Random &random, gpipe_function function, const gpipe_window &w,
                     gpipe_type type) {
  Case call = windowCase(function, w, type);
  gpipe_int inputs = w.input_channels / w.groups, outputs = w.output_channels / w.groups;
  // The sizes of the forward op's input, filter and output, and which of them the routine takes.
  std::array sizes{w.samples * volumeOf(w.input) * w.input_channels,
                   w.output_channels * volumeOf(w.size) * inputs,
                   w.samples * volumeOf(w.output) * w.output_channels};
  constexpr int kRoles[][3] = {{0, 1, 2}, {2, 1, 0}, {0, 2, 1}};
  const int *roles = kRoles[function - GPIPE_CONV];
  std::vector<double> first = addTensor(call, random, type, sizes[roles[0]]);
  if (w.bias_relu) { // Some of the libraries' ReLUs turn NaN into 0.
    first.front() = NAN;
    call.tensors[0] = tensorOf(type, GPIPE_READS, first);
  }
  std::vector<double> second = addTensor(call, random, type, sizes[roles[1]]);
  Sums sums(sizes[roles[2]]);
  forEachPair(w, [&](gpipe_int output, gpipe_int tap, gpipe_int input) {
    for (gpipe_int o = 0; o < w.output_channels; ++o)
      for (gpipe_int i = 0; i < inputs; ++i) {
        std::array at{input * w.input_channels + o / outputs * inputs + i,
                      (o * volumeOf(w.size) + tap) * inputs + i, output * w.output_channels + o};
        sums.add(at[roles[2]], first[at[roles[0]]] * second[at[roles[1]]]);
      }
  });
  std::vector<double> bias =
      w.bias_relu ? addTensor(call, random, type, w.output_channels) : std::vector<double>();
  sums.addResult(call, random, type, /*accumulates=*/false, w.tf32);
  // The sum may be rounded before the epilogue.
  for (size_t i = 0; i < call.expected.size() && w.bias_relu; ++i) {
    double biased = call.expected[i] + bias[i % bias.size()];
    call.expected[i] = biased < 0 ? 0 : biased;
    call.tolerances[i] += roundingOf(type) * std::abs(biased);
  }
  return call;
}

Case poolCase(Random &random, gpipe_function function, const gpipe_window &w, gpipe_type type) {
  Case call = windowCase(function, w, type);
  gpipe_int channels = w.input_channels, outputs = w.samples * volumeOf(w.output) * channels;
  std::vector<double> x = addTensor(call, random, type, w.samples * volumeOf(w.input) * channels,
                                    GPIPE_READS, /*range=*/4, /*whole=*/true);
  x[pick(random, 0, std::ssize(x) - 1)] = NAN;
  call.tensors[0] = tensorOf(type, GPIPE_READS, x);
  bool forward = function == GPIPE_POOL;
  std::vector<double> dy = forward ? std::vector<double>() : addTensor(call, random, type, outputs);
  Sums sums(forward ? outputs : x.size());
  auto connect = [&](gpipe_int input, gpipe_int output) {
    sums.add(forward ? output : input, forward ? x[input] : dy[output]);
  };
  std::vector<gpipe_int> maxima(outputs, -1);
  forEachPair(w, [&](gpipe_int output, gpipe_int, gpipe_int input) {
    for (gpipe_int c = 0; c < channels; ++c) {
      gpipe_int from = input * channels + c, &best = maxima[output * channels + c];
      if (!w.maximum)
        connect(from, output * channels + c);
      else if (best < 0 || x[from] > x[best] || std::isnan(x[from]))
        best = from;
    }
  });
  for (gpipe_int output = 0; output < outputs && w.maximum; ++output)
    connect(maxima[output], output);
  sums.addResult(call, random, type, /*accumulates=*/false);
  return call;
}

Case lookupCase(Random &random, gpipe_function function, gpipe_lookup lookup,
                const std::vector<int64_t> &indices, gpipe_type type) {
  bool gathers = function == GPIPE_GATHER;
  gpipe_type tableType = gathers ? type : GPIPE_F32;
  lookup.indices = std::ssize(indices);
  lookup.element_bytes = std::ssize(tensorOf(tableType, GPIPE_READS, {0}).bytes);
  Case call{.parameters = {.function = function, .lookup = lookup},
            .description = concat("function ", function, " of type ", type, ": ", lookup.indices,
                                  " indices into ", lookup.outer, " x ", lookup.entries, " x ",
                                  lookup.inner, ", accumulate ", lookup.accumulate)};
  gpipe_int tableSize = lookup.outer * lookup.entries * lookup.inner;
  gpipe_int valuesSize = lookup.outer * lookup.indices * lookup.inner;
  std::vector<double> source =
      addTensor(call, random, type, gathers ? tableSize : valuesSize, GPIPE_READS, /*range=*/100);
  call.tensors.push_back(tensorOf(GPIPE_I64, GPIPE_READS, {indices.begin(), indices.end()}));
  Sums sums(gathers ? valuesSize : tableSize);
  for (gpipe_int at = 0; at < valuesSize; ++at) {
    gpipe_int row = at / lookup.inner, index = indices[row % lookup.indices];
    index += index < 0 ? lookup.entries : 0;
    gpipe_int inTable =
        (row / lookup.indices * lookup.entries + index) * lookup.inner + at % lookup.inner;
    if (index >= 0 && index < lookup.entries)
      sums.add(gathers ? at : inTable, source[gathers ? inTable : at]);
  }
  sums.addResult(call, random, tableType, lookup.accumulate);
  if (gathers)
    call.tolerances.assign(call.tolerances.size(), 0);
  return call;
}

} // namespace gpipe::runtime::test
