// ONNX's Einsum, as GEMMs of two operands at a time.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

constexpr size_t kMostOperands = 64;
constexpr double kLargestIntermediate = 1 << 28;

/// A letter is its character code. The axes under an ellipsis are ..., -2, -1, so they align at the
/// right as in a broadcast, and sort before the letters.
using Labels = SmallVector<int64_t>;

struct Term {
  Value tensor;
  Labels labels;
};

Labels parseLabels(StringRef text, int64_t ellipsisRank) {
  Labels labels;
  for (bool hadEllipsis = false; !text.empty();) {
    if (!hadEllipsis && text.consume_front("...")) {
      hadEllipsis = true;
      llvm::append_range(labels, llvm::seq<int64_t>(-ellipsisRank, 0));
    } else if (llvm::isAlpha(text.front())) {
      labels.push_back(text.front());
      text = text.drop_front();
    } else {
      throw Error("the equation is malformed at ", quote(text));
    }
  }
  return labels;
}

/// Those of `labels` that are, or are not, among `others`.
Labels filter(const Labels &labels, const Labels &others, bool among) {
  return llvm::to_vector(llvm::make_filter_range(
      labels, [&](int64_t label) { return llvm::is_contained(others, label) == among; }));
}

Labels join(Labels first, const Labels &second) {
  first.append(second);
  return first;
}

int64_t axisOf(const Labels &labels, int64_t label) {
  return llvm::find(labels, label) - labels.begin();
}

class Einsum {
public:
  explicit Einsum(Node &node) : b(node.b) {
    std::string equation = node.text("equation", "");
    std::erase(equation, ' ');
    auto [left, right] = StringRef(equation).split("->");
    SmallVector<StringRef> texts;
    left.split(texts, ',');
    SmallVector<Value> operands = node.allInputs();
    if (texts.size() != operands.size())
      throw Error("the equation has ", texts.size(), " terms for ", operands.size(), " inputs");
    if (operands.size() > kMostOperands)
      throw Error("it has more than ", kMostOperands, " inputs");
    for (auto [text, operand] : llvm::zip(texts, operands))
      addTerm(text, operand);
    if (left.size() < equation.size())
      parseOutput(right);
    else
      inferOutput();
  }

  Value build() {
    for (Term &term : terms)
      term = withDistinctAxes(term);
    for (size_t index = 0; index < terms.size(); ++index)
      sumUnneeded(terms[index], neededBesides(index, index));
    while (terms.size() > 1)
      contractCheapestPair();
    return arrange(terms.front(), output);
  }

private:
  void addTerm(StringRef text, Value tensor) {
    int64_t unnamed = rankOf(tensor) - llvm::count_if(text, llvm::isAlpha);
    Labels labels = parseLabels(text, std::max<int64_t>(unnamed, 0));
    if (std::ssize(labels) != rankOf(tensor))
      throw Error("term ", quote(text), " does not fit shape ", formatShape(shapeOf(tensor)));
    for (auto [label, size] : llvm::zip(labels, shapeOf(tensor))) {
      int64_t &known = sizes.try_emplace(label, 1).first->second;
      if (known != 1 && size != 1 && known != size)
        throw Error("term ", quote(text), " gives size ", size, " to an axis of size ", known);
      known = size == 1 ? known : size;
    }
    terms.push_back({tensor, labels});
  }

  void parseOutput(StringRef text) {
    output = parseLabels(text, llvm::count_if(sizes, [](auto entry) { return entry.first < 0; }));
    for (int64_t label : output)
      if (!sizes.contains(label) || llvm::count(output, label) > 1)
        throw Error("output ", quote(text), " repeats a letter, or has one that no input has");
  }

  void inferOutput() {
    Labels all;
    for (const Term &term : terms)
      all.append(term.labels);
    for (int64_t label : llvm::make_first_range(sizes))
      if (label < 0 || llvm::count(all, label) == 1)
        output.push_back(label);
  }

  Shape sizesOf(const Labels &labels) const {
    return llvm::map_to_vector(labels, [&](int64_t label) { return sizes.at(label); });
  }

  int64_t countOf(const Labels &labels) const { return nn::product(checkedShape(sizesOf(labels))); }

  /// The term with its axes in the order of `labels`, and size 1 for those that it lacks.
  Value arrange(const Term &term, const Labels &labels) {
    Shape permutation, shape;
    for (int64_t label : labels) {
      bool present = llvm::is_contained(term.labels, label);
      if (present)
        permutation.push_back(axisOf(term.labels, label));
      shape.push_back(present ? sizes.at(label) : 1);
    }
    return b.reshape(b.transpose(term.tensor, permutation), shape);
  }

  /// Drops the axes that are broadcast, and takes the diagonal of those that share a label.
  Term withDistinctAxes(Term term) {
    auto &[x, labels] = term;
    for (int64_t axis = rankOf(x) - 1; axis >= 0; --axis)
      if (shapeOf(x)[axis] != sizes.at(labels[axis])) {
        x = dropAxis(b, x, axis);
        labels.erase(labels.begin() + axis);
      }
    for (int64_t axis = rankOf(x) - 1; axis >= 0; --axis) {
      int64_t first = axisOf(labels, labels[axis]), size = shapeOf(x)[axis];
      if (first == axis)
        continue;
      labels.erase(labels.begin() + axis);
      Shape merged = sizesOf(labels);
      merged[first] *= size;
      x = b.slice(b.reshape(b.moveAxis(x, axis, first), merged), first, 0, size, size + 1);
    }
    return term;
  }

  /// The labels that the output, or any term but these two, has.
  Labels neededBesides(size_t first, size_t second) const {
    Labels needed = output;
    for (auto [index, term] : llvm::enumerate(terms))
      if (index != first && index != second)
        needed.append(filter(term.labels, needed, false));
    return needed;
  }

  void sumUnneeded(Term &term, const Labels &needed) {
    Shape axes = llvm::map_to_vector(filter(term.labels, needed, false),
                                     [&](int64_t label) { return axisOf(term.labels, label); });
    term.labels = filter(term.labels, needed, true);
    term.tensor = b.reshape(b.reduce(nn::Reduction::Sum, term.tensor, axes), sizesOf(term.labels));
  }

  Term contract(const Term &lhs, const Term &rhs, const Labels &needed) {
    Labels shared = filter(lhs.labels, rhs.labels, true);
    Labels stacked = filter(shared, needed, true), summed = filter(shared, needed, false);
    Labels rows = filter(lhs.labels, shared, false), columns = filter(rhs.labels, shared, false);
    Labels labels = join(join(stacked, rows), columns);
    if (summed.empty()) {
      Value left = arrange(lhs, labels);
      return {b.mul(left, arrange(rhs, labels)), labels};
    }
    auto matrices = [&](const Term &term, const Labels &down, const Labels &across) {
      Shape shape = sizesOf(stacked);
      shape.append({countOf(down), countOf(across)});
      return b.reshape(arrange(term, join(join(stacked, down), across)), shape);
    };
    Value left = matrices(lhs, rows, summed);
    Value product = multiplyMatrices(b, left, matrices(rhs, summed, columns));
    return {b.reshape(product, sizesOf(labels)), labels};
  }

  /// Takes the two terms whose product is smallest. Left to right could form a huge outer product.
  void contractCheapestPair() {
    std::tuple<double, size_t, size_t> best{INFINITY, 0, 1};
    for (size_t second = 1; second < terms.size(); ++second)
      for (size_t first = 0; first < second; ++first) {
        const Labels &lhs = terms[first].labels, &rhs = terms[second].labels;
        Labels both = join(lhs, filter(rhs, lhs, false));
        double elements = 1;
        for (int64_t size : sizesOf(filter(both, neededBesides(first, second), true)))
          elements *= static_cast<double>(size);
        best = std::min(best, {elements, first, second});
      }
    auto [elements, first, second] = best;
    int64_t largest = countOf(output);
    for (const Term &term : terms)
      largest = std::max(largest, nn::sizeOf(term.tensor));
    if (elements > std::max(kLargestIntermediate, static_cast<double>(largest)))
      throw Error("it needs a partial product of more than 2^28 elements");
    terms[first] = contract(terms[first], terms[second], neededBesides(first, second));
    terms.erase(terms.begin() + second);
  }

  nn::Builder &b;
  SmallVector<Term, 2> terms;
  Labels output;
  std::map<int64_t, int64_t> sizes;
};

} // namespace

void addEinsumHandlers(HandlerTable &table) {
  table.add(
      "Einsum", 12, [](Node &n) { return Einsum(n).build(); },
      "Up to 64 inputs; a partial product larger than them and the output has up to 2^28 elements");
}

} // namespace gpipe
