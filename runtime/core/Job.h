// Makes one job of the processes that a launcher started.

#pragma once

#include "core/Program.h"

#include <functional>

namespace gpipe::runtime {

/// Throws, naming a rank that differs, unless all processes run the same file.
void agreeOnProgram(const gpipe_program &program);

/// There must be a process for each rank.
void checkProcessCount(const gpipe_program &program);

/// Runs a command in every process, once they agree on the program and on `flags`. If it throws in
/// any, it throws in the leader, and the others exit with the same status and no message.
void runInAllProcesses(const gpipe_program &program, std::string_view flags,
                       const std::function<void()> &command);

} // namespace gpipe::runtime
