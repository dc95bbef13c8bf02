#include "formats/Error.h"

#include <cstdlib>
#include <filesystem>

namespace gpipe {

std::string describeFailure(const std::exception &failure) {
  if (dynamic_cast<const Error *>(&failure))
    return failure.what();
  if (dynamic_cast<const std::bad_alloc *>(&failure) ||
      dynamic_cast<const std::length_error *>(&failure))
    return "the host is out of memory";
  if (const auto *file = dynamic_cast<const std::filesystem::filesystem_error *>(&failure))
    return concat("cannot use ",
                  file->path1().empty() ? "the current folder" : quote(file->path1().string()),
                  ": ", file->code().message());
  if (const auto *system = dynamic_cast<const std::system_error *>(&failure))
    return system->code() == std::errc::resource_unavailable_try_again
               ? "the system allows no more threads; use fewer --stages, --replicas or --threads"
               : "the system refused a request: " + system->code().message();
  bool isShown = dynamic_cast<const InternalError *>(&failure) || std::getenv("GPIPE_DEBUG");
  return concat(
      "gpipe has met a fault of its own", isShown ? concat(" (", failure.what(), ")") : "",
      "; please report it, with the model and what this command prints with GPIPE_DEBUG=1");
}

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
