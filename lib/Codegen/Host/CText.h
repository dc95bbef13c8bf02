// Spells values in C, for the tables of the runtime's `program.h`.

#pragma once

#include "nn/Collectives.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

#include <string>

namespace gpipe {

/// A literal that holds any bytes, and is safe inside a `//` comment too.
std::string cString(llvm::StringRef bytes);

/// Lines of comment that list `names`, each after `indent`. Nothing if there are none.
std::string cComment(llvm::ArrayRef<llvm::StringRef> names, llvm::StringRef indent);

/// The constant of `program.h` that `name` stands for.
inline std::string enumerator(llvm::StringRef name) { return "GPIPE_" + name.upper(); }
inline std::string cGroup(nn::Group group) { return enumerator(stringifyEnum(group)) + "_GROUP"; }

/// As in "1, 2, 3".
std::string cNumbers(llvm::ArrayRef<int64_t> numbers);
/// Exactly, even if it is not finite.
std::string cReal(double value);

/// A `GPIPE_LIST` of `type`, with an item a line.
std::string cList(llvm::StringRef type, llvm::ArrayRef<std::string> items);
/// A `GPIPE_LIST` of `gpipe_int`, on one line.
std::string cList(llvm::ArrayRef<int64_t> numbers);

} // namespace gpipe
