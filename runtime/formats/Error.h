// The errors that users see.

#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gpipe {

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// A sentence that names the cause and, where there is one, the cure. Exit status 1.
class Error : public std::runtime_error {
public:
  template <typename... Parts>
  explicit Error(const Parts &...parts) : std::runtime_error(concat(parts...)) {}
};

/// A wrong command line. Exit status 2.
class UsageError : public Error {
public:
  using Error::Error;
};

/// A fault of gpipe's own. It is no `Error`, so that no search takes it for a dead end.
class InternalError : public std::logic_error {
public:
  using std::logic_error::logic_error;
};

/// A sentence for the user, who never gets the words of a C++ library unless `GPIPE_DEBUG` is set.
std::string describeFailure(const std::exception &failure);

inline void flushOutput(std::ostream &standardOutput) {
  if (!standardOutput.flush())
    throw Error("cannot write to standard output");
}

/// A name from a user's file, in quotes, with control characters made harmless.
std::string quote(std::string_view name);

std::string formatShape(std::span<const int64_t> shape);

/// The items of `range`, each through `format`, separated by commas.
template <typename Range, typename Format>
std::string join(const Range &range, Format format) {
  std::string text;
  for (const auto &item : range)
    text += concat(text.empty() ? "" : ", ", format(item));
  return text;
}

} // namespace gpipe
