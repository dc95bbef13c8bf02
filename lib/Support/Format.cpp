#include "Support/Format.h"

#include "formats/Error.h"

#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Unicode.h"

#include <cmath>

using llvm::formatv;

namespace gpipe {
namespace {

struct Unit {
  double size;
  const char *name;
};

constexpr Unit kTimeUnits[] = {{1, "us"}, {1e3, "ms"}, {1e6, "s"}};
constexpr Unit kSizeUnits[] = {{0x1p10, "KiB"}, {0x1p20, "MiB"}, {0x1p30, "GiB"}, {0x1p40, "TiB"}};

/// The largest of `units` that leaves at least 1.
Unit unitFor(double value, llvm::ArrayRef<Unit> units) {
  while (units.size() > 1 && value >= units[1].size)
    units = units.drop_front();
  return units.front();
}

} // namespace

std::string printable(llvm::StringRef text) {
  std::string result;
  for (const llvm::UTF8 *at = text.bytes_begin(); at != text.bytes_end();) {
    const llvm::UTF8 *next = at;
    llvm::UTF32 character = 0;
    if (llvm::convertUTF8Sequence(&next, text.bytes_end(), &character, llvm::strictConversion) ==
            llvm::conversionOK &&
        llvm::sys::unicode::isPrintable(static_cast<int>(character)))
      result.append(std::exchange(at, next), next);
    else
      result += formatv("\\x{0:x-2}", static_cast<unsigned>(*at++));
  }
  return result;
}

std::string quoteName(llvm::StringRef name) { return quote(printable(name)); }

std::string formatDuration(double microseconds, bool isRound) {
  Unit unit = unitFor(microseconds, kTimeUnits);
  double value = microseconds / unit.size;
  if (isRound)
    return concat(value, " ", unit.name);
  return formatv(value < 10 && unit.size > 1 ? "{0:F2} {1}" : "{0:F1} {1}", value, unit.name);
}

std::string formatSize(int64_t bytes) {
  if (bytes < 1024)
    return concat(bytes, " B");
  Unit unit = unitFor(static_cast<double>(bytes), kSizeUnits);
  return formatv("{0:F1} {1}", static_cast<double>(bytes) / unit.size, unit.name);
}

std::string formatSizeAtLeast(int64_t bytes) {
  if (bytes < 1024)
    return formatSize(bytes);
  Unit unit = unitFor(static_cast<double>(bytes), kSizeUnits);
  double value = static_cast<double>(bytes) / unit.size, steps = value < 10 ? 100 : 10;
  return formatv(value < 10 ? "{0:F2} {1}" : "{0:F1} {1}", std::ceil(value * steps) / steps,
                 unit.name);
}

std::string formatPercent(double share) { return formatv("{0:F1}%", 100 * share); }

std::string formatNumber(double value) {
  if (value >= 100 && value < 1e15)
    return formatv("{0:N}", std::llround(value));
  int decimals = value > 0 && value < 100 ? 2 - static_cast<int>(std::floor(std::log10(value))) : 0;
  return formatv("{0}", llvm::format("%.*f", std::min(decimals, 9), value));
}

std::string formatCount(int64_t number, llvm::StringRef one, llvm::StringRef many) {
  return formatv("{0:N} {1}", number, number == 1 ? one : many);
}

} // namespace gpipe
