#include "Codegen/Host/Packings.h"

#include "Codegen/Host/CText.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {

static std::string describeFormula(nn::PositionsAttr positions,
                                   function_ref<size_t(StringAttr)> inputNumber) {
  std::vector<std::string> terms;
  DenseMap<Attribute, int64_t> numbers;
  // Each part is visited once, after its own.
  positions.walk([&](nn::FormulaAttr term) {
    std::string fields =
        formatv("GPIPE_TERM_{0}, {1}", stringifyEnum(term.getKind()).upper(), term.getLength());
    if (ArrayAttr operands = term.getOperands())
      fields +=
          ", {" +
          cNumbers(llvm::map_to_vector(operands, [&](Attribute x) { return numbers.at(x); })) + "}";
    else if (DenseF64ArrayAttr table = term.getTable())
      fields += ", .table = " + cList("double", llvm::map_to_vector(table.asArrayRef(), cReal));
    else
      fields += formatv(", .input = {0}, .offset = {1}, .stride = {2}",
                        term.getInput() ? inputNumber(term.getInput()) : 0, term.getOffset(),
                        term.getStride());
    numbers[term] = std::ssize(terms);
    terms.push_back("{" + fields + "}");
  });
  return formatv("{{{0}, {1}}", positions.getLength(), cList("gpipe_term", terms));
}

std::string describePacking(nn::PackingAttr packing, function_ref<size_t(StringAttr)> inputNumber) {
  std::vector<std::string> needs, keys;
  for (auto need : packing.getNeeds().getAsRange<nn::PositionsAttr>())
    needs.push_back(describeFormula(need, inputNumber));
  for (auto own : packing.getKeys().getAsRange<nn::KeysAttr>())
    keys.push_back(
        formatv("{{{0}, .attends_itself = {1}, .causal = {2}, .is_local = {3}, .leaks = {4}}",
                describeFormula(own.getMask(), inputNumber), int{own.getAttendsItself()},
                int{own.getCausal()}, int{own.getIsLocal()}, int{own.getLeaks()}));
  return formatv("{{.length = {0}, .capacity = {1}, .before = {2}, .after = {3}, .margin = {4},\n"
                 " .exact = {5}, .from_start = {6}, .has_steps = {7}, .ranks = {10},\n .needs = "
                 "{8},\n .keys = {9}}",
                 packing.getLength(), packing.getCapacity(), packing.getBefore(),
                 packing.getAfter(), packing.getMargin(), int{packing.getExact()},
                 int{packing.getFromStart()}, int{packing.getHasSteps()},
                 cList("gpipe_formula", needs), cList("gpipe_keys", keys), packing.getRanks());
}

} // namespace gpipe
