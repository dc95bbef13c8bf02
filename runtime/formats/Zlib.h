// zlib-ng, whose CRC-32 is several times as fast as zlib's. An emitted project has only zlib.

#pragma once

#ifdef GPIPE_PLAIN_ZLIB
#define ZLIB_CONST
#include <zlib.h>
#define GPIPE_ZLIB(function) function
#else
#include <zlib-ng.h>
#define GPIPE_ZLIB(function) zng_##function
using z_stream = zng_stream; // NOLINT(readability-identifier-naming): zlib's name.
#endif
