// How compiled programs and the tools alike parse flags, report errors and exit.

#pragma once

#include "formats/Mapping.h"

#include <CLI/CLI.hpp>
#include <csignal>
#include <fcntl.h>
#include <iostream>

namespace gpipe {

/// Accepts whole numbers from 1 to `most`.
inline CLI::Validator upTo(int64_t most) { return CLI::Range(int64_t{1}, most).description(""); }

/// Makes each fault of an output an error where it is written, and no silent end or stray write.
inline void prepareStreams() {
  // No file may get a closed stream's number. Writing to this one fails.
  for (int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (::fcntl(stream, F_GETFD) < 0)
      ::open("/dev/null", O_RDONLY);
  for (int signal : {SIGPIPE, SIGXFSZ})
    std::signal(signal, SIG_IGN);
}

/// Parses the command line, calls `action`, and returns the exit status.
template <typename Action>
int runCommandLine(CLI::App &app, int argc, char **argv, Action action) {
  auto report = [&](std::string_view message, int status) {
    std::cerr << app.get_name() << ": error: " << message << "\n";
    return status;
  };
  prepareStreams();
  MappingGuard guard;
  try {
    try {
      app.parse(argc, argv);
      action();
    } catch (const CLI::Success &success) {
      app.exit(success);
    }
    flushOutput(std::cout);
    return 0;
  } catch (const CLI::ParseError &error) {
    return report(concat(error.what(), "; see --help"), 2);
  } catch (const UsageError &error) {
    return report(error.what(), 2);
  } catch (const std::exception &error) {
    return report(describeFailure(error), 1);
  }
}

} // namespace gpipe
