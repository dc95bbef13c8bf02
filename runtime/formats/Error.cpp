#include "formats/Error.h"

namespace gpipe {

std::string quote(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "'";
  for (char c : name) {
    auto code = static_cast<unsigned char>(c);
    if (code < ' ' || code == 0x7f)
      text += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    else
      text += c;
  }
  return text + "'";
}

std::string formatShape(std::span<const int64_t> shape) {
  return "[" + join(shape, [](int64_t size) { return size; }) + "]";
}

} // namespace gpipe
