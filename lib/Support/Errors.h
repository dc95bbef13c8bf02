// The errors that the search tells apart.

#pragma once

#include "formats/Error.h"

namespace gpipe {

/// The graph has a fixed batch, and cannot be given the size that was asked for.
class FixedBatchError : public Error {
public:
  using Error::Error;
};

/// A pass has failed. Unlike an import, that says nothing of which sizes or flags suit the model.
class PassFailure : public Error {
public:
  using Error::Error;
};

} // namespace gpipe
