// The environment variables that steer the emulator.

#pragma once

#include <cstdint>
#include <string_view>

namespace gpipe::emulator {

int64_t seed();
int gpuCount();
/// As in 90 for 9.0.
int computeCapability();
/// As in 91501 for 9.15.1, or 0 for that of the headers.
int cudnnRelease();
/// As in 22809 for 2.28.9, or 0 for that of the headers.
int ncclRelease();
/// What each GPU offers to a program.
size_t deviceBytes();
/// Whether each host thread's work runs one piece at a time, in the order of issue.
bool isSerial();
/// How many launches a stream holds before the next one blocks the host.
int64_t queueDepth();
bool loadsLazily();

/// Whether `GPIPE_EMULATOR_FAULTS`, a list with commas, names this fault.
bool injects(std::string_view fault);

/// Counts one chance for a fault. Says whether `GPIPE_EMULATOR_FAULTS` picks this one, as `fault=N`
/// does the N-th and `fault` the first.
bool strikes(std::string_view fault);

} // namespace gpipe::emulator
