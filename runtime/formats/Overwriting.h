// Keeps a mistyped command from replacing the files that it reads.

#pragma once

#include "formats/Error.h"
#include "formats/Files.h"

namespace gpipe {

inline void refuseToOverwrite(std::initializer_list<fs::path> inputs,
                              std::initializer_list<fs::path> outputs) {
  for (const fs::path &output : outputs)
    for (const fs::path &input : inputs)
      if (std::error_code ignored; fs::equivalent(input, output, ignored))
        throw UsageError("writing ", quote(output.string()),
                         " would destroy an input; choose another name");
}

} // namespace gpipe
