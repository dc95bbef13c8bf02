// Reads and writes the compiler's options as the text that a pass takes.

#include "Support/Options.h"
#include "formats/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/StringSaver.h"
#include <iomanip>

namespace gpipe {
namespace {

std::vector<Flag> allFlagsOf(CompileOptions &options) {
  std::vector<Flag> all;
  for (FlagGroup &group : flagsOf(options))
    llvm::append_range(all, group.flags);
  return all;
}

/// Each call returns whether `text` is a value of the field's type.
struct FieldReader {
  bool operator()(bool *field) const {
    *field = text != "false";
    return text.empty() || text == "true" || text == "false";
  }
  template <std::integral Integer>
  bool operator()(Integer *field) const {
    return llvm::to_integer(text, *field, 10) &&
           (most == 0 || (*field >= 1 && std::cmp_less_equal(*field, most)));
  }
  bool operator()(std::optional<int64_t> *field) const { return (*this)(&field->emplace()); }
  bool operator()(std::optional<double> *field) const {
    return llvm::to_float(text, field->emplace());
  }
  bool operator()(Flag::Size field) const { return (*field.bytes = parseSize(text)) > 0; }
  bool operator()(std::string *field) const { return !(*field = text).empty(); }
  bool operator()(std::filesystem::path *field) const { return !(*field = text).empty(); }
  bool operator()(std::vector<std::string> *field) const {
    return !field->emplace_back(text).empty();
  }

  std::string text;
  int64_t most;
};

/// Each call returns the field's values.
struct FieldWriter {
  using Values = std::vector<std::string>;

  template <typename Number>
  Values operator()(Number *field) const {
    return {concat(std::boolalpha, std::setprecision(std::numeric_limits<double>::max_digits10),
                   *field)};
  }
  template <typename Number>
  Values operator()(std::optional<Number> *field) const {
    return *field ? (*this)(&**field) : Values();
  }
  Values operator()(Flag::Size field) const { return (*this)(field.bytes); }
  Values operator()(std::filesystem::path *field) const { return {field->string()}; }
  Values operator()(Values *field) const { return *field; }
};

} // namespace

std::vector<std::string> parsePassOptions(llvm::StringRef text, CompileOptions &options) {
  llvm::BumpPtrAllocator memory;
  llvm::StringSaver saver(memory);
  llvm::SmallVector<const char *> words;
  llvm::cl::TokenizeGNUCommandLine(text, saver, words);
  std::vector<Flag> flags = allFlagsOf(options);
  std::vector<std::string> others;
  for (llvm::StringRef word : words) {
    auto [name, value] = word.split('=');
    auto flag = std::ranges::find(flags, name.str(), &Flag::name);
    if (flag == flags.end())
      others.push_back(word.str());
    else if ((!flag->choices.empty() && !llvm::is_contained(flag->choices, value)) ||
             !std::visit(FieldReader{value.str(), flag->most}, flag->field))
      throw UsageError("the option ", quote(name), " cannot be ", quote(value));
  }
  return others;
}

std::string formatPassOptions(CompileOptions options) {
  CompileOptions defaults;
  std::vector<std::string> words;
  for (auto [flag, plain] : llvm::zip_equal(allFlagsOf(options), allFlagsOf(defaults))) {
    FieldWriter::Values values = std::visit(FieldWriter(), flag.field);
    if (values == std::visit(FieldWriter(), plain.field))
      continue;
    for (const std::string &value : values) {
      std::string &word = words.emplace_back(flag.name + "=");
      for (char letter : value)
        word += concat(
            llvm::isSpace(letter) || llvm::StringRef("\"'\\").contains(letter) ? "\\" : "", letter);
    }
  }
  return llvm::join(words, " ");
}

} // namespace gpipe
