#include "Pipeline/IrDump.h"

#include "Support/Format.h"
#include "formats/Error.h"
#include "formats/Files.h"
#include "formats/Mapping.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace gpipe {

static constexpr StringLiteral kFirstWords = "// From --dump-ir.";

/// One word of a shell's command, on one line.
static std::string shellWord(StringRef text) {
  std::string word = "'";
  for (char letter : printable(text))
    word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

IrDump::IrDump(fs::path given) : folder(std::move(given)) {
  fs::create_directories(folder);
  for (const fs::path &file : fs::directory_iterator(folder))
    if (file.extension() == ".mlir" && fs::is_regular_file(file) &&
        mapFile(file).text().starts_with(kFirstWords))
      fs::remove(file);
}

void IrDump::add(ModuleOp module, StringRef name, StringRef options) {
  std::string text;
  llvm::raw_string_ostream os(text);
  os << kFirstWords << "\n";
  if (!latest.empty())
    os << "// gpipe-opt " << latest << " --" << name
       << (options.empty() ? "" : "=" + shellWord(options)) << " --mlir-print-debuginfo\n";
  module.print(os, OpPrintingFlags().enableDebugInfo().assumeVerified());
  latest = llvm::formatv("{0,0+2}-{1}.mlir", count++, name);
  if (fs::exists(folder / latest))
    throw Error(quote((folder / latest).string()),
                " is in the way of --dump-ir, which did not write it");
  writeFile(folder / latest, text + "\n");
}

void IrDump::add(ModuleOp module, Pass &pass) {
  std::string text; // As in "name{option=1}".
  llvm::raw_string_ostream os(text);
  pass.printAsTextualPipeline(os);
  StringRef options = StringRef(text).drop_front(pass.getArgument().size());
  add(module, pass.getArgument(), options.empty() ? options : options.drop_front().drop_back());
}

} // namespace gpipe
