// Names and figures, as messages and reports show them.

#pragma once

#include "llvm/ADT/StringRef.h"

#include <string>

namespace gpipe {

/// Spells out, as in `\x1b`, the bytes of whatever is not a visible character in UTF-8.
std::string printable(llvm::StringRef text);
std::string quoteName(llvm::StringRef name);

/// A round time goes without trailing zeros.
std::string formatDuration(double microseconds, bool isRound = false);
std::string formatSize(int64_t bytes);
/// Rounded up, by at most a hundredth.
std::string formatSizeAtLeast(int64_t bytes);
std::string formatPercent(double share);
/// With at least three significant digits.
std::string formatNumber(double value);
std::string formatCount(int64_t number, llvm::StringRef one, llvm::StringRef many);

} // namespace gpipe
