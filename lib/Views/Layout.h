// Where the elements of a view lie in the tensor beneath it.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// `size` positions, `stride` elements apart.
struct Run {
  int64_t size = 1;
  int64_t stride = 0;

  bool operator==(const Run &) const = default;
};
using Runs = llvm::SmallVector<Run, 2>;

/// Nested runs, outermost first, that visit a view's elements in row-major order. A layout has no
/// shape, so a reshape leaves it alone; and neighbouring runs are merged, so equal layouts compare
/// equal.
class Layout {
public:
  Layout(int64_t offset, llvm::ArrayRef<Run> runs);
  static Layout contiguous(int64_t size) { return {0, Run{size, 1}}; }
  static Layout join(int64_t offset, llvm::ArrayRef<Runs> axes);

  bool operator==(const Layout &) const = default;

  /// Visits each element `times` times in a row.
  Layout repeatEach(int64_t times) const;

  /// The runs of each axis of `shape`, unless the edge of an axis falls unevenly inside a run.
  std::optional<llvm::SmallVector<Runs>> splitInto(llvm::ArrayRef<int64_t> shape) const;

  /// One stride for each axis of a space that refines this layout.
  nn::Shape stridesOver(llvm::ArrayRef<int64_t> space) const;

  int64_t offset;
  Runs runs;
};

/// The coarsest loop nest over some elements in which each of a set of layouts has plain strides.
class Space {
public:
  explicit Space(int64_t size) : edges{1} { addEdge(size); }

  int64_t size() const { return edges.back(); }
  /// These return false, and leave the space unusable, if no loop nest suits all that was added.
  bool refine(const Layout &layout);
  /// Ends an axis after every `elements` elements.
  bool addEdge(int64_t elements);
  /// Adds an innermost axis.
  void extend(int64_t size);
  /// Outermost first. Empty for a single element.
  nn::Shape shape() const;

private:
  /// Ascending, and each divides the next.
  llvm::SmallVector<int64_t> edges;
};

/// The layout of the result of `view`, given that of its input, if strides can express it.
std::optional<Layout> applyView(mlir::Operation *view, const Layout &input);

/// The layout of a value over `nn::viewedTensor(value)`, once `--nn-legalize-views` has run.
Layout layoutOf(mlir::Value value);

/// Whether `applyView` succeeds all the way from the viewed tensor to `value`.
bool hasLayout(mlir::Value value);

/// The vector that `value` repeats for each row of `columns` elements, if it does.
mlir::Value findRepeatedRow(mlir::Value value, int64_t columns);

/// How a kernel reads the input of a pad, at each element of the pad's result.
struct PaddedRead {
  /// The read happens only where `position` is at least `first` and less than `end`.
  struct Bound {
    Layout position;
    int64_t first, end;
  };
  Layout layout;
  llvm::SmallVector<Bound, 1> bounds;
};
std::optional<PaddedRead> describePad(nn::PadOp pad);

} // namespace gpipe
