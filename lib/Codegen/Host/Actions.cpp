#include "Codegen/Host/Actions.h"

#include "llvm/Support/FormatVariadic.h"

#include <utility>

namespace gpipe {

void ActionList::addRun(std::string fields) {
  endRun();
  run = std::move(fields);
  inRun = std::exchange(inNextRun, {});
}

void ActionList::add(std::string fields, std::optional<int> after) {
  endRun();
  if (after)
    inNextRun.emplace(*after, std::move(fields));
  else
    items.push_back("{" + fields + "}");
}

void ActionList::endRun() {
  if (run.empty())
    return;
  int launched = 0;
  for (const auto &[launches, fields] : std::exchange(inRun, {})) {
    if (launches > launched)
      items.push_back(
          llvm::formatv("{{{0}, {1}, {2}}", run, std::exchange(launched, launches), launches));
    items.push_back("{" + fields + "}");
  }
  items.push_back(launched == 0 ? "{" + run + "}"
                                : llvm::formatv("{{{0}, {1}, 0}", run, launched).str());
  run.clear();
}

llvm::SmallVector<std::string, 0> ActionList::finish() && {
  endRun();
  return std::move(items);
}

} // namespace gpipe
