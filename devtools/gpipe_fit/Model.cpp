// The compiler's own cost model behind a C interface, so that the fit has no formulas of its own.
// Tables are row-major, and `model.py` names their columns.

#include "Cost/Gpu/GpuModel.h"

using namespace gpipe;

namespace {

int64_t whole(double value) { return static_cast<int64_t>(value); }
Arithmetic arithmeticOf(double value) { return static_cast<Arithmetic>(whole(value)); }

MatmulWork matmulOf(const double *row) {
  return {.m = whole(row[1]),
          .n = whole(row[2]),
          .k = whole(row[3]),
          .batch = whole(row[0]),
          .transposedA = row[4] != 0,
          .transposedB = row[5] != 0,
          .arithmetic = arithmeticOf(row[6])};
}

ConvolutionWork convolutionOf(const double *row) {
  auto plane = [&](int first) {
    return std::array{int64_t{1}, whole(row[first]), whole(row[first + 1])};
  };
  return {.pass = static_cast<ConvolutionWork::Pass>(whole(row[0])),
          .samples = whole(row[1]),
          .inputChannels = whole(row[2]),
          .outputChannels = whole(row[3]),
          .input = plane(4),
          .output = plane(6),
          .size = plane(8),
          .strides = plane(10),
          .arithmetic = arithmeticOf(row[12])};
}

KernelWork kernelOf(const double *row) {
  return {.points = whole(row[0]),
          .rowLength = whole(row[1]),
          .passes = whole(row[2]),
          .bytesRead = row[3],
          .bytesWritten = row[4],
          .operations = row[5]};
}

} // namespace

extern "C" {

/// Null past the last one.
const char *gpipe_coefficient_name(size_t index) {
  static GpuCoefficients coefficients;
  static const auto names = coefficients.named();
  return index < names.size() ? names[index].first.c_str() : nullptr;
}

/// `family` is an index into `kWorkloadFamilies`. Without `values`, the coefficients are those
/// that were built in. Returns whether the catalogue has the GPU.
bool gpipe_predict(const char *gpu, const double *values, size_t family, const double *table,
                   size_t rows, size_t columns, double *times) {
  std::optional<Device> device = findGpu(gpu);
  if (!device)
    return false;
  GpuCoefficients coefficients = coefficientsOf(device->name);
  if (values)
    for (auto &[name, value] : coefficients.named())
      *value = *values++;
  GpuModel model(device->gpu, coefficients);
  std::string_view name = kWorkloadFamilies.at(family);
  for (size_t i = 0; i < rows; ++i, table += columns)
    times[i] = name == "matmul"        ? model.timeUs(matmulOf(table))
               : name == "convolution" ? model.timeUs(convolutionOf(table))
                                       : model.timeUs(kernelOf(table));
  return true;
}

/// `values` are the members of `Ring`, and each row is a collective, its bytes and its ranks.
void gpipe_predict_collectives(const double *values, const double *table, size_t rows,
                               double *times) {
  Ring ring{values[0], values[1], values[2], values[3], values[4]};
  for (size_t i = 0; i < rows; ++i, table += 3)
    times[i] = ring.collectiveUs(static_cast<Collective>(whole(table[0])), table[1],
                                 static_cast<int>(table[2]));
}

void gpipe_predict_transfers(const double *values, const double *bytes, size_t rows,
                             double *times) {
  for (size_t i = 0; i < rows; ++i)
    times[i] = Link{values[0], values[1]}.transferUs(bytes[i]);
}

} // extern "C"
