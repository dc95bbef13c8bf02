#include "Codegen/Host/CText.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include <cmath>

namespace gpipe {

static constexpr const char *kEmptyList = "{0, 0}";

std::string cString(llvm::StringRef bytes) {
  std::string text;
  llvm::raw_string_ostream os(text);
  os << '"';
  // Octal, because a hexadecimal escape would swallow the digits after it. '?' starts trigraphs.
  for (char c : bytes) {
    if (llvm::isPrint(c) && !llvm::StringRef("\"\\?").contains(c))
      os << c;
    else
      os << llvm::format("\\%03o", static_cast<unsigned char>(c));
  }
  os << '"';
  return text;
}

std::string cComment(llvm::ArrayRef<llvm::StringRef> names, llvm::StringRef indent) {
  constexpr size_t kColumns = 100;
  std::string text, line;
  for (auto [number, name] : llvm::enumerate(names)) {
    std::string word = " " + cString(name) + (number + 1 < names.size() ? "," : "");
    if (!line.empty() && line.size() + word.size() > kColumns)
      text += std::exchange(line, "") + "\n";
    line += (line.empty() ? indent.str() + "//" : "") + word;
  }
  return line.empty() ? text : text + line + "\n";
}

std::string cReal(double value) {
  if (std::isfinite(value))
    return llvm::formatv("{0:e16}", value);
  return std::isnan(value) ? "__builtin_nan(\"\")"
                           : (value < 0 ? "-__builtin_inf()" : "__builtin_inf()");
}

std::string cNumbers(llvm::ArrayRef<int64_t> numbers) {
  return llvm::join(llvm::map_range(numbers, llvm::itostr), ", ");
}

std::string cList(llvm::StringRef type, llvm::ArrayRef<std::string> items) {
  if (items.empty())
    return kEmptyList;
  std::string lines;
  for (llvm::StringRef item : items) {
    for (llvm::StringRef line : llvm::split(item, '\n'))
      lines += "\n  " + line.str();
    lines += ",";
  }
  return llvm::formatv("{{(const {0}[]){{{1}\n}, {2}}", type, lines, items.size());
}

std::string cList(llvm::ArrayRef<int64_t> numbers) {
  if (numbers.empty())
    return kEmptyList;
  return llvm::formatv("{{(const gpipe_int[]){{{0}}, {1}}", cNumbers(numbers), numbers.size());
}

} // namespace gpipe
