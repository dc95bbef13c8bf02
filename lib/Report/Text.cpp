// Writes a plan for the terminal.

#include "Report/Words.h"
#include "formats/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Unicode.h"

using llvm::formatv;
using llvm::StringRef;

namespace gpipe {
namespace {

constexpr int kColumns = 100;
constexpr int kGutter = 2;
/// For the names of devices and schedules, which may be files'.
constexpr int kWidestName = 20;

using Row = std::vector<std::string>;

int widthOf(StringRef printed) { return llvm::sys::unicode::columnWidthUTF8(printed); }

/// Makes `name` printable, and drops its middle if it is wider than `width`.
std::string fit(StringRef name, int width) {
  std::string printed = printable(name);
  if (widthOf(printed) <= width)
    return printed;
  constexpr StringRef kDots = "...";
  // A piece that ends inside a character has a negative width.
  auto longest = [&](int room, auto take) {
    for (size_t bytes = 4 * static_cast<size_t>(room);; --bytes)
      if (StringRef piece = take(bytes); widthOf(piece) >= 0 && widthOf(piece) <= room)
        return piece;
  };
  int room = width - static_cast<int>(kDots.size());
  StringRef head = longest(room / 2, [&](size_t n) { return StringRef(printed).take_front(n); });
  StringRef tail =
      longest(room - widthOf(head), [&](size_t n) { return StringRef(printed).take_back(n); });
  return (head + kDots + tail).str();
}

/// Fills lines with `words`. A word is never broken.
Row fill(llvm::ArrayRef<std::string> words, int width) {
  Row lines;
  for (const std::string &word : words)
    if (!lines.empty() && widthOf(lines.back()) + 1 + widthOf(word) <= width)
      lines.back() += " " + word;
    else
      lines.push_back(word);
  return lines;
}

/// Lines after the first are indented.
std::string paragraph(StringRef text) {
  Row lines;
  for (StringRef line : llvm::split(text, '\n')) {
    Row words;
    for (StringRef word : llvm::split(line, ' '))
      words.push_back(printable(word));
    llvm::append_range(lines, fill(words, kColumns - kGutter));
  }
  return llvm::join(lines, "\n" + std::string(kGutter, ' ')) + "\n";
}

std::string paragraphs(llvm::ArrayRef<std::string> texts, StringRef bullet = "") {
  std::string result;
  for (const std::string &text : texts)
    result += paragraph(bullet.str() + text);
  return result;
}

/// Pads printable cells into columns. `alignments` has an 'l' or an 'r' for each.
Row alignColumns(llvm::ArrayRef<Row> rows, StringRef alignments) {
  std::vector<int> widths(alignments.size());
  for (const Row &row : rows)
    for (auto [width, cell] : llvm::zip(widths, row))
      width = std::max(width, widthOf(cell));
  Row lines;
  for (const Row &row : rows) {
    std::string &line = lines.emplace_back();
    for (auto [cell, width, alignment] : llvm::zip(row, widths, alignments)) {
      std::string padding(width - widthOf(cell), ' ');
      line += (alignment == 'l' ? cell + padding : padding + cell) + std::string(kGutter, ' ');
    }
  }
  return lines;
}

std::string endLine(StringRef line) { return line.rtrim(' ').str() + "\n"; }

/// A range is broken only if it is too long for a line of its own.
Row moduleLines(const PlanSummary::Stage &stage, int room) {
  constexpr StringRef kTo = " to ";
  Row pieces;
  for (const PlanSummary::Chunk &chunk : stage.chunks) {
    if (chunk.modules.empty())
      continue;
    if (!pieces.empty())
      pieces.back() += ",";
    int width = room - (&chunk == &stage.chunks.back() ? 0 : 1);
    auto [first, last] = StringRef(chunk.modules).split(kTo);
    if (last.empty() || widthOf(printable(chunk.modules)) <= width)
      pieces.push_back(fit(chunk.modules, width));
    else
      llvm::append_values(pieces, fit(first, room), fit(kTo.str() + last.str(), width));
  }
  return fill(pieces, room);
}

std::string stageTable(const PlanSummary &plan) {
  std::vector<Row> rows{{"stage", "device", "forward", "backward", "memory/cap", "sent"}};
  for (auto [number, stage] : llvm::enumerate(plan.stages))
    rows.push_back({concat(number), fit(stage.device, kWidestName), formatDuration(stage.forwardUs),
                    formatDuration(stage.backwardUs), formatMemory(stage),
                    formatSize(stage.sentBytes)});
  if (!plan.trains)
    for (Row &row : rows)
      row.erase(row.begin() + 3);
  Row lines = alignColumns(rows, "rlrrrr");

  // The modules take the room that is left, and more lines if they must.
  constexpr int kLeastRoom = 24;
  int indent = widthOf(lines.front()), room = std::max(kColumns - indent, kLeastRoom);
  std::string text = lines.front() + "modules\n";
  for (auto [line, stage] : llvm::zip(llvm::drop_begin(lines), plan.stages))
    text += endLine(line + llvm::join(moduleLines(stage, room), "\n" + std::string(indent, ' ')));
  return text + "Times are predictions for one micro-batch. Bytes sent are those of a step.\n";
}

} // namespace

std::string formatPlan(const PlanSummary &plan) {
  std::string text = paragraph(describePlan(plan)) + paragraphs(describeTensors(plan)) +
                     paragraphs(plan.notes) + "\n" + stageTable(plan) + "\n";
  text += formatv("Predicted step: {0}, or {1} samples a second, with a bubble of {2}.\n",
                  formatDuration(plan.stepUs), formatNumber(plan.samplesPerSecond()),
                  formatPercent(plan.bubble));
  text += paragraphs(describeRates(plan));
  text += formatv(
      "Predicted slowest stage, with transfers: {0}; no partition can beat {1}, a gap of {2}.\n",
      formatDuration(plan.bottleneckUs), formatDuration(plan.lowerBoundUs),
      formatPercent(plan.gap()));
  text += paragraphs(describeTraffic(plan));
  if (plan.generation)
    text += "\n" + paragraphs(describeGeneration(plan));
  if (!plan.reasons.empty())
    text += "\nWhy this plan:\n" + paragraphs(plan.reasons, "- ");
  return text;
}

std::string formatComparison(llvm::ArrayRef<Alternative> alternatives) {
  if (alternatives.size() < 2)
    return "";
  constexpr int kWidestSchedule = 15, kLeastRoom = 11;
  Comparison comparison(alternatives);
  std::vector<Row> figures{comparison.heading};
  llvm::append_range(figures, comparison.rows);
  Row devices;
  for (Row &row : figures) {
    devices.push_back(row.front());
    row.erase(row.begin());
    row.front() = fit(row.front(), kWidestSchedule);
  }
  // The devices take the room that the figures leave.
  Row lines = alignColumns(figures, "lrrrrrr");
  int room = std::max(kColumns - widthOf(lines.front()), kLeastRoom);
  std::vector<Row> rows;
  for (auto [name, line] : llvm::zip(devices, lines))
    rows.push_back({fit(name, room), line});

  std::string text = "\nComparison of predictions, with the memory of the fullest stage:\n";
  for (const std::string &line : alignColumns(rows, "ll"))
    text += endLine(line);
  return text + paragraphs(comparison.verdicts);
}

} // namespace gpipe
