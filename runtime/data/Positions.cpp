#include "data/Positions.h"

#include "core/Program.h"

#include <algorithm>

namespace gpipe::runtime {
namespace {

/// The shortest span with all the positions whose value passes `test`.
template <typename Test>
Positions hullOf(std::span<const double> values, Test test) {
  auto first = std::ranges::find_if(values, test);
  auto end = std::find_if(values.rbegin(), values.rend(), test).base();
  return first < end ? Positions{first - values.begin(), end - values.begin()} : Positions();
}

Positions joined(const Positions &x, const Positions &y) {
  if (x.isEmpty() || y.isEmpty())
    return x.isEmpty() ? y : x;
  return {std::min(x.first, y.first), std::max(x.end, y.end)};
}

bool isVisible(double entry) { return !(entry <= kHiding); }
bool isPlain(double entry) { return entry > kBlind; }

/// Whether a query may find all its keys hidden. `span` has the queries, if they attend themselves.
bool mayBeBlind(const gpipe_keys &keys, std::span<const double> mask, const Positions &span) {
  if (keys.is_local)
    return !keys.attends_itself || span.end > std::ssize(mask) ||
           !std::all_of(mask.begin() + span.first, mask.begin() + span.end, isPlain);
  Positions plain = hullOf(mask, isPlain);
  return plain.isEmpty() || (keys.causal && plain.first > (keys.attends_itself ? span.first : 0));
}

} // namespace

Positions allPositions(const gpipe_packing &packing) {
  return {-packing.margin, packing.length + packing.margin};
}

Positions neededPositions(const gpipe_packing &packing, const SampleReader &read) {
  if (packing.needs.count == 0 && packing.keys.count == 0)
    return allPositions(packing);
  std::vector<double> needed(packing.length);
  for (const gpipe_formula &need : items(packing.needs)) {
    std::vector<double> own = evaluate(need, read);
    for (size_t position = 0; position < own.size(); ++position)
      needed[position] += own[position] != 0;
  }
  Positions span = hullOf(needed, [](double count) { return count > 0; });
  for (gpipe_int position = span.first; packing.exact && position < span.end; ++position)
    if (needed[position] > 0)
      span.chosen.push_back(static_cast<int>(position));
  if (packing.exact)
    return span;

  auto all = items(packing.keys);
  std::vector<std::vector<double>> masks;
  for (const gpipe_keys &keys : all)
    masks.push_back(evaluate(keys.mask, read));
  // Queries from elsewhere come first, since the keys that they need attend others in turn.
  for (bool attendsItself : {false, true})
    for (size_t index = 0; index < all.size(); ++index) {
      if ((all[index].attends_itself != 0) != attendsItself || (attendsItself && span.isEmpty()))
        continue;
      Positions visible = hullOf(masks[index], isVisible);
      if (attendsItself && all[index].causal)
        visible.end = std::min(visible.end, span.end + packing.after);
      span = joined(span, visible);
    }

  Positions within =
      span.isEmpty()
          ? span
          : Positions{packing.from_start ? 0 : std::max<gpipe_int>(span.first - packing.before, 0),
                      std::min(span.end + packing.after, packing.length)};
  for (size_t index = 0; index < all.size(); ++index)
    if (all[index].leaks && !(all[index].attends_itself && span.isEmpty()) &&
        mayBeBlind(all[index], masks[index], within))
      return allPositions(packing);
  if (span.isEmpty())
    return span;
  return {std::max((packing.from_start ? 0 : span.first) - packing.before, -packing.margin),
          std::min(span.end + packing.after, packing.length + packing.margin)};
}

} // namespace gpipe::runtime
