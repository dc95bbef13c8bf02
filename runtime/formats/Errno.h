#pragma once

#include <cerrno>
#include <string>
#include <system_error>

namespace gpipe {

inline std::string lastError() { return std::generic_category().message(errno); }

} // namespace gpipe
