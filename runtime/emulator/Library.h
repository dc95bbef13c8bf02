// What the stand-ins for NVIDIA's libraries ask of the emulated machine.

#pragma once

#include "emulator/Machine.h"

#include <string_view>
#include <vector>

namespace gpipe::emulator {

/// Enqueues a library's work, whose loads and stores the emulator cannot see for itself.
void enqueueCall(cudaStream_t stream, std::string_view name, std::vector<Touch> touches,
                 std::function<void()> work);

/// Counts that something happened, for `GPIPE_EMULATOR_REPORT`.
void count(std::string_view event);
/// Keeps the largest value of a figure, for the same.
void noteMost(std::string_view figure, int64_t value);

} // namespace gpipe::emulator
