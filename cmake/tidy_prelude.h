// What tidy.py parses once for many files. Most of the cost of a file is in the templates that
// the dialects' ops instantiate, or else in the standard library.

#pragma once

#ifdef TIDY_WITH_MLIR

#include "nn/Builder.h"
#include "pipe/Pipe.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Pass/Pass.h"

#else

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <sstream>
#include <thread>

#endif

#ifdef ONNX_NAMESPACE
#include <onnx/onnx_pb.h>
#endif

#ifdef GTEST_LINKED_AS_SHARED_LIBRARY
#include <gtest/gtest.h>
#include <random>
#endif
