#include "Codegen/Host/LibraryCalls.h"

#include "Codegen/Host/CText.h"
#include "pipe/LibraryCalls.h"

#include "llvm/ADT/StringExtras.h"

namespace gpipe {
namespace {

/// A designated initializer. C makes zero of what it leaves out.
class Fields {
public:
  void addText(llvm::StringRef name, llvm::StringRef value) {
    all.push_back(llvm::formatv(".{0} = {1}", name, value));
  }
  void add(llvm::StringRef name, int64_t value) {
    if (value != 0)
      addText(name, llvm::itostr(value));
  }
  void add(llvm::StringRef name, llvm::ArrayRef<int64_t> values) {
    if (llvm::any_of(values, [](int64_t value) { return value != 0; }))
      addText(name, "{" + cNumbers(values) + "}");
  }
  void add(llvm::StringRef name, const gpipe_heads &at) {
    add(name, std::array{at.offset, at.sample_stride, at.position_stride, at.head_stride});
  }

  std::string as(llvm::StringRef member) const {
    return llvm::formatv(".{0} = {{{1}}", member, llvm::join(all, ", "));
  }

private:
  std::vector<std::string> all;
};

std::string initializerOf(const gpipe_matmul &p) {
  Fields fields;
  fields.add("m", p.m);
  fields.add("n", p.n);
  fields.add("k", p.k);
  fields.add("batch", p.batch);
  fields.add("accumulate", p.accumulate);
  fields.add("bias", p.bias);
  fields.add("activation", p.activation);
  fields.add("tf32", p.tf32);
  fields.add("a_offset", p.a_offset);
  fields.add("a_transposed", p.a_transposed);
  fields.add("a_leading", p.a_leading);
  fields.add("a_batch_strides", p.a_batch_strides);
  fields.add("b_offset", p.b_offset);
  fields.add("b_transposed", p.b_transposed);
  fields.add("b_leading", p.b_leading);
  fields.add("b_batch_strides", p.b_batch_strides);
  fields.add("b_bits", p.b_bits);
  fields.add("b_group", p.b_group);
  fields.add("b_zero_points", p.b_zero_points);
  fields.add("experts", p.experts);
  fields.add("fp8", p.fp8);
  fields.add("a_is_gradient", p.a_is_gradient);
  fields.add("b_is_gradient", p.b_is_gradient);
  return fields.as("matmul");
}

std::string initializerOf(const gpipe_attention &a) {
  Fields fields;
  fields.add("samples", a.samples);
  fields.add("heads", a.heads);
  fields.add("key_heads", a.key_heads);
  fields.add("queries", a.queries);
  fields.add("keys", a.keys);
  fields.add("depth", a.depth);
  fields.add("value_depth", a.value_depth);
  fields.add("behind", a.behind);
  fields.add("ahead", a.ahead);
  fields.add("safe", a.safe);
  fields.add("biased", a.biased);
  fields.add("masked", a.masked);
  fields.add("segmented", a.segmented);
  fields.add("leaks", a.leaks);
  fields.add("fills", a.fills);
  fields.add("trains", a.trains);
  fields.add("trains_bias", a.trains_bias);
  fields.add("query_rows", a.query_rows);
  fields.add("key_rows", a.key_rows);
  fields.addText("scale", cReal(a.scale));
  if (a.cap != 0)
    fields.addText("cap", cReal(a.cap));
  fields.add("q", a.q);
  fields.add("k", a.k);
  fields.add("v", a.v);
  fields.add("bias", a.bias);
  fields.add("mask", a.mask);
  if (auto [matrices, stream, threshold, scale] = a.dropout; matrices > 0)
    fields.addText("dropout",
                   "{" + cNumbers({matrices, stream, threshold}) + ", " + cReal(scale) + "}");
  return fields.as("attention");
}

std::string initializerOf(const gpipe_window &w) {
  Fields fields;
  fields.add("samples", w.samples);
  fields.add("input_channels", w.input_channels);
  fields.add("output_channels", w.output_channels);
  fields.add("groups", w.groups);
  fields.add("maximum", w.maximum);
  fields.add("spatial_axes", w.spatial_axes);
  fields.add("tf32", w.tf32);
  fields.add("input", w.input);
  fields.add("output", w.output);
  fields.add("size", w.size);
  fields.add("strides", w.strides);
  fields.add("dilations", w.dilations);
  fields.add("padding", w.padding);
  fields.add("bias_relu", w.bias_relu);
  return fields.as("window");
}

std::string initializerOf(const gpipe_lookup &lookup) {
  Fields fields;
  fields.add("outer", lookup.outer);
  fields.add("entries", lookup.entries);
  fields.add("inner", lookup.inner);
  fields.add("indices", lookup.indices);
  fields.add("element_bytes", lookup.element_bytes);
  fields.add("accumulate", lookup.accumulate);
  fields.addText("node", cString(lookup.node));
  return fields.as("lookup");
}

std::string initializerOf(const gpipe_sampler &sampler) {
  Fields fields;
  fields.add("rows", sampler.rows);
  fields.add("words", sampler.words);
  return fields.as("sampler");
}

std::string initializerOf(const gpipe_row_pass &pass) {
  Fields fields;
  fields.add("rows", pass.rows);
  fields.add("length", pass.length);
  fields.add("count", pass.count);
  fields.add("descending", pass.descending);
  if (pass.threshold != 0)
    fields.addText("threshold", cReal(pass.threshold));
  return fields.as("row_pass");
}

std::string initializerOf(const gpipe_collective_call &call) {
  Fields fields;
  fields.addText("kind", enumerator(stringifyEnum(static_cast<nn::CollectiveKind>(call.kind))));
  fields.addText("group", cGroup(static_cast<nn::Group>(call.group)));
  fields.add("reduction", call.reduction);
  fields.add("joins", call.joins);
  fields.add("outer", call.outer);
  fields.add("elements", call.elements);
  return fields.as("collective");
}

} // namespace

std::string describeLibraryCall(pipe::LibraryOp op) {
  pipe::LibraryCall call = pipe::callOf(op);
  return enumerator(pipe::nameOf(pipe::functionOf(call))) + ", " +
         std::visit([](auto typed) { return initializerOf(forRuntime(typed)); }, call);
}

} // namespace gpipe
