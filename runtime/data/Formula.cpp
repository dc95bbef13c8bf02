#include "data/Formula.h"

#include "core/Program.h"

#include <algorithm>
#include <numeric>

namespace gpipe::runtime {
namespace {

using Values = std::vector<double>;

Values evaluateTerm(const gpipe_term &term, const std::vector<Values> &earlier,
                    const SampleReader &read) {
  auto each = [&](auto valueAt) {
    Values values(term.length);
    for (gpipe_int position = 0; position < term.length; ++position)
      values[position] = static_cast<double>(valueAt(position));
    return values;
  };
  auto at = [&](int operand, gpipe_int position) {
    const Values &values = earlier[term.operands[operand]];
    return values[values.size() == 1 ? 0 : position];
  };
  auto pairs = [&](auto combine) {
    return each([&](gpipe_int position) { return combine(at(0, position), at(1, position)); });
  };
  auto all = [&](auto combine) {
    const Values &values = earlier[term.operands[0]];
    return Values{std::accumulate(values.begin() + 1, values.end(), values.front(), combine)};
  };
  auto larger = [](double x, double y) { return x > y || x != x ? x : y; };
  auto smaller = [](double x, double y) { return x < y || x != x ? x : y; };
  switch (term.kind) {
  case GPIPE_TERM_TABLE:
    return {term.table.items, term.table.items + term.table.count};
  case GPIPE_TERM_POSITION:
    return each([&](gpipe_int position) { return term.offset + term.stride * position; });
  case GPIPE_TERM_READ:
    return each([&, elements = read(term.input)](gpipe_int position) {
      gpipe_int index = term.offset + term.stride * position;
      return index >= 0 && index < std::ssize(elements) ? elements[index] : 0;
    });
  case GPIPE_TERM_ADD:
    return pairs(std::plus());
  case GPIPE_TERM_SUB:
    return pairs(std::minus());
  case GPIPE_TERM_MUL:
    return pairs(std::multiplies());
  case GPIPE_TERM_MAX:
    return pairs(larger);
  case GPIPE_TERM_MIN:
    return pairs(smaller);
  case GPIPE_TERM_EQ:
    return pairs(std::equal_to());
  case GPIPE_TERM_NE:
    return pairs(std::not_equal_to());
  case GPIPE_TERM_LT:
    return pairs(std::less());
  case GPIPE_TERM_LE:
    return pairs(std::less_equal());
  case GPIPE_TERM_SELECT:
    return each([&](gpipe_int position) { return at(at(0, position) != 0 ? 1 : 2, position); });
  case GPIPE_TERM_FLOAT:
    return each([&](gpipe_int position) { return static_cast<float>(at(0, position)); });
  case GPIPE_TERM_SUM_ALL:
    return all(std::plus());
  case GPIPE_TERM_MAX_ALL:
    return all(larger);
  case GPIPE_TERM_MIN_ALL:
    return all(smaller);
  }
  return {};
}

} // namespace

std::vector<double> evaluate(const gpipe_formula &formula, const SampleReader &read) {
  std::vector<Values> values;
  for (const gpipe_term &term : items(formula.terms))
    values.push_back(evaluateTerm(term, values, read));
  values.back().resize(formula.length, values.back().front());
  return std::move(values.back());
}

} // namespace gpipe::runtime
