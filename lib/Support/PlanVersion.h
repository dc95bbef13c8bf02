#pragma once

namespace gpipe {

/// Of the JSON that `--plan` writes, for a model or for a cost graph.
inline constexpr int kPlanVersion = 1;

} // namespace gpipe
