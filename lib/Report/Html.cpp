// Writes a plan as one page, which loads nothing and has no script.

#include "Report/Charts.h"
#include "Report/Style.h"
#include "formats/Error.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using llvm::ArrayRef;
using llvm::formatv;

namespace gpipe {
namespace {

using Stage = PlanSummary::Stage;

//===------------------------------------------------------------------------------------------===//
// Building blocks
//===------------------------------------------------------------------------------------------===//

class Table {
public:
  struct Column {
    Markup heading;
    /// Figures are the default. Others are "word", "name", which may break, and "chart".
    std::string style;
  };

  explicit Table(std::vector<Column> columns) : columns(std::move(columns)) {}

  void add(std::vector<Markup> cells, const std::string &style = "") {
    cells.resize(columns.size());
    Markup row;
    for (auto [column, cell] : llvm::zip(columns, cells))
      row += tag("td", column.style, cell);
    body += tag("tr", style, row) + Markup::literal("\n");
  }

  Markup finish() const {
    Markup head;
    for (const Column &column : columns)
      head += tag("th", column.style, column.heading);
    return tag("div", "scrolls", tag("table", tag("thead", tag("tr", head)) + tag("tbody", body)));
  }

private:
  std::vector<Column> columns;
  Markup body;
};

Markup section(const std::string &id, const std::string &heading, const std::string &caption,
               const Markup &content) {
  Markup header = tag("h2", heading) + (caption.empty() ? Markup() : tag("p", caption));
  return Markup::element("section", {{"id", id}}, tag("header", header) + content) +
         Markup::literal("\n");
}

Markup list(ArrayRef<std::string> sentences) {
  Markup items;
  for (const std::string &sentence : sentences) {
    Markup lines;
    for (llvm::StringRef line : llvm::split(sentence, '\n'))
      lines += tag("div", line.str());
    items += tag("li", lines);
  }
  return sentences.empty() ? Markup() : tag("ul", items);
}

Markup folded(const std::string &summary, const Markup &content) {
  return tag("details", tag("summary", summary) + content);
}

Segment timeSegment(RunKind kind, double us) { return {seriesOf(kind), us, formatDuration(us)}; }

/// The series that any of `bars`, which have the same ones, gives room to.
std::vector<Series> seriesIn(ArrayRef<std::vector<Segment>> bars) {
  std::vector<Series> used;
  for (size_t part = 0; part < bars.front().size(); ++part)
    if (llvm::any_of(bars, [&](const auto &bar) { return bar[part].value > 0; }))
      used.push_back(bars.front()[part].series);
  return used;
}

//===------------------------------------------------------------------------------------------===//
// Sections
//===------------------------------------------------------------------------------------------===//

Markup headlines(const PlanSummary &plan) {
  auto tile = [](const std::string &label, const std::string &figure, const std::string &remark) {
    return tag("div", tag("dt", label) + tag("dd", tag("strong", figure) + remark));
  };
  const Stage &fullest = fullestStage(plan);
  std::string where = concat("on stage ", &fullest - plan.stages.data());
  if (fullest.capBytes > 0)
    where = concat("of ", formatSize(fullest.capBytes), ", ", where);
  return tag(
      "dl",
      tile("Predicted step", formatDuration(plan.stepUs),
           "for " + formatCount(plan.batch, "sample", "samples")) +
          tile("Predicted throughput",
               formatNumber(plan.length > 0 ? plan.tokensPerSecond() : plan.samplesPerSecond()),
               plan.length > 0 ? concat("tokens a second, at ", formatNumber(plan.meanLength),
                                        " of ", plan.length, " a sample")
                               : "samples a second") +
          tile("Predicted share of peak", formatPercent(plan.shareOfPeak()),
               "in " + plan.precision) +
          tile("Predicted bubble", formatPercent(plan.bubble), "of the stages' time is idle") +
          tile("Gap to the bound", formatPercent(plan.gap()),
               "slowest stage: " + formatDuration(plan.bottleneckUs)) +
          tile("Peak memory", formatSize(fullest.memory.total()), where));
}

/// The update is spread over `microBatches`, as it is in the bound.
std::vector<Segment> timesOf(const Stage &stage, int64_t microBatches) {
  // Rounding may leave a trace where nothing is left.
  double rest = stage.backwardUs - stage.weightGradientUs - stage.recomputeUs;
  return {timeSegment(RunKind::Forward, stage.forwardUs),
          timeSegment(RunKind::Recompute, stage.recomputeUs),
          timeSegment(RunKind::Backward, std::max(rest, 0.0)),
          timeSegment(RunKind::WeightGradient, stage.weightGradientUs),
          timeSegment(RunKind::Update, stage.updateUs / static_cast<double>(microBatches))};
}

double totalOf(ArrayRef<Segment> segments) {
  double total = 0;
  for (const Segment &segment : segments)
    total += segment.value;
  return total;
}

std::vector<Segment> memoryOf(const Stage &stage) {
  auto segment = [](Series series, int64_t bytes) {
    return Segment{series, static_cast<double>(bytes), formatSize(bytes)};
  };
  return {segment({"weights", "weights"}, stage.memory.weights),
          segment({"gradients", "gradients"}, stage.memory.gradients),
          segment({"optimizer", "optimizer state"}, stage.memory.optimizerState),
          segment({"activations", "activations"}, stage.memory.activations),
          segment({"workspace", "workspace"}, stage.memory.workspace)};
}

/// The numbers behind the bars.
Markup stageFigures(const PlanSummary &plan) {
  auto segmentsOf = [&](const Stage &stage) {
    std::vector<Segment> segments = timesOf(stage, plan.microBatches);
    llvm::append_range(segments, memoryOf(stage));
    return segments;
  };
  std::vector<Table::Column> columns{{"stage"}};
  for (const Segment &segment : segmentsOf(plan.stages.front()))
    columns.push_back({segment.series.label});
  Table table(columns);
  for (auto [number, stage] : llvm::enumerate(plan.stages)) {
    std::vector<Markup> cells{concat(number)};
    for (const Segment &segment : segmentsOf(stage))
      cells.emplace_back(segment.value > 0 ? segment.figure : "-");
    table.add(cells);
  }
  return folded("The figures", table.finish());
}

Markup stages(const PlanSummary &plan) {
  std::vector<std::vector<Segment>> times, memories;
  double slowest = plan.lowerBoundUs, largest = 0;
  for (const Stage &stage : plan.stages) {
    times.push_back(timesOf(stage, plan.microBatches));
    memories.push_back(memoryOf(stage));
    slowest = std::max(slowest, totalOf(times.back()));
    largest = std::max(largest, static_cast<double>(stage.memory.total()));
  }
  // A distant cap would leave the bars too short to read.
  constexpr double kFarthestCap = 4;
  double memoryScale = largest;
  bool showsCap = false;
  for (const Stage &stage : plan.stages)
    if (auto cap = static_cast<double>(stage.capBytes); cap > 0 && cap <= kFarthestCap * largest) {
      memoryScale = std::max(memoryScale, cap);
      showsCap = true;
    }

  Table table({{"stage"},
               {"device", "word"},
               {"modules", "name"},
               {"predicted time", "chart"},
               {},
               {"memory", "chart"},
               {},
               {"sent a step"}});
  for (auto [number, stage, time, memory] : llvm::enumerate(plan.stages, times, memories)) {
    Markup ranges;
    for (const PlanSummary::Chunk &chunk : stage.chunks)
      ranges += tag("div", chunk.modules);
    table.add({concat(number), stage.device, ranges, drawBar(time, slowest, plan.lowerBoundUs),
               formatDuration(totalOf(time)),
               drawBar(memory, memoryScale, static_cast<double>(stage.capBytes)),
               formatMemory(stage), formatSize(stage.sentBytes)},
              plan.stages.size() > kMostTallRows ? "close" : "");
  }
  std::vector<Series> timeKey = seriesIn(times), memoryKey = seriesIn(memories);
  timeKey.push_back({"mark", "lower bound"});
  if (showsCap)
    memoryKey.push_back({"mark", "cap"});
  return section("stages", "Stages",
                 concat("Times are a micro-batch's share of a step. With transfers, no partition's "
                        "slowest stage can beat ",
                        formatDuration(plan.lowerBoundUs), "."),
                 tag("div", "legends", drawLegend(timeKey) + drawLegend(memoryKey)) +
                     table.finish() + stageFigures(plan));
}

Markup timeline(const PlanSummary &plan) {
  double endUs = timelineEndUs(plan);
  if (endUs <= 0)
    return {};
  std::vector<Series> key;
  for (RunKind kind : {RunKind::Forward, RunKind::Recompute, RunKind::Backward,
                       RunKind::WeightGradient, RunKind::Update})
    if (llvm::any_of(plan.stages, [&](const Stage &stage) {
          return std::ranges::count(stage.runs, kind, &PlanSummary::Run::kind) > 0;
        }))
      key.push_back(seriesOf(kind));
  key.push_back({"idle", "idle"});

  std::string caption = concat("A simulated step of ", formatDuration(endUs), ", a row a stage.");
  if (llvm::any_of(plan.stages, [](const Stage &stage) { return stage.chunks.size() > 1; }))
    caption += " Every second chunk of a stage is paler.";
  if (std::abs(endUs - plan.stepUs) > 0.01 * plan.stepUs)
    caption += " The predicted step also allows for the host, and for what stages share.";
  return section("timeline", "Timeline", caption, drawLegend(key) + drawTimeline(plan));
}

Markup comparison(ArrayRef<Alternative> alternatives) {
  if (alternatives.size() < 2)
    return {};
  constexpr ptrdiff_t kChartColumn = 2;
  Comparison comparison(alternatives);
  std::vector<Table::Column> columns;
  for (const std::string &heading : comparison.heading)
    columns.push_back({heading, std::ssize(columns) < kChartColumn ? "word" : ""});
  columns.insert(columns.begin() + kChartColumn, {"predicted throughput", "chart"});
  auto rateOf = [](const Alternative &other) {
    return other.plan ? other.plan->samplesPerSecond() : 0;
  };
  double fastest = rateOf(*std::ranges::max_element(alternatives, {}, rateOf));

  Table table(columns);
  for (auto [alternative, row] : llvm::zip(alternatives, comparison.rows)) {
    std::vector<Markup> cells(row.begin(), row.end());
    double rate = rateOf(alternative);
    if (alternative.plan)
      cells.insert(cells.begin() + kChartColumn,
                   drawBar({{{"plain", "samples a second"}, rate, formatNumber(rate)}}, fastest));
    table.add(cells, alternative.plan ? "" : "unfit");
  }
  return section(
      "comparison", "Comparison",
      "Predictions for the plan of each set of devices, with its fullest stage's memory.",
      table.finish() + list(comparison.verdicts));
}

Markup costliestOps(const PlanSummary &plan) {
  constexpr size_t kShown = 12;
  double total = 0;
  for (const PlanSummary::OpGroup &group : plan.ops)
    total += group.totalUs();
  if (total <= 0)
    return {};
  ArrayRef<PlanSummary::OpGroup> shown = ArrayRef(plan.ops).take_front(kShown);
  std::vector<std::vector<Segment>> bars;
  Table table(
      {{"module", "name"}, {"kind", "word"}, {"predicted time", "chart"}, {}, {"share"}, {"runs"}});
  for (const PlanSummary::OpGroup &group : shown) {
    bars.push_back({timeSegment(RunKind::Forward, group.forwardUs),
                    timeSegment(RunKind::Backward, group.backwardUs),
                    timeSegment(RunKind::Update, group.updateUs)});
    table.add({group.module, group.kind, drawBar(bars.back(), shown.front().totalUs()),
               formatDuration(group.totalUs()), formatPercent(group.totalUs() / total),
               formatv("{0:N}", group.launches).str()});
  }
  return section("ops", "Costliest ops", "Summed over a step and over all stages.",
                 drawLegend(seriesIn(bars)) + table.finish());
}

Markup candidates(const PlanSummary &plan) {
  using Candidate = PlanSummary::Candidate;
  if (plan.candidates.empty())
    return {};
  std::vector<Candidate> sorted = plan.candidates;
  std::ranges::stable_sort(sorted, {},
                           [](const Candidate &tried) { return tried.stepUs.value_or(INFINITY); });
  auto chosen = llvm::find_if(sorted, [&](const Candidate &tried) {
    return tried.stepUs && tried.schedule == plan.schedule && tried.recompute == plan.recompute &&
           tried.microBatchSize == plan.microBatchSize;
  });

  auto tabulate = [&](ArrayRef<Candidate> some) {
    double slowest = 0;
    for (const Candidate &tried : some)
      slowest = std::max(slowest, tried.stepUs.value_or(0));
    Table table({{"schedule", "word"},
                 {"recompute", "word"},
                 {"micro-batch size"},
                 {"predicted step", "chart"},
                 {},
                 {"", "word"}});
    for (const Candidate &tried : some) {
      bool isChosen = &tried == std::to_address(chosen);
      std::vector<Markup> cells{tried.schedule, tried.recompute, concat(tried.microBatchSize)};
      if (std::optional<double> us = tried.stepUs)
        llvm::append_values(
            cells, drawBar({{{"plain", "predicted step"}, *us, formatDuration(*us)}}, slowest),
            formatDuration(*us), isChosen ? "chosen" : "");
      else
        cells.emplace_back("does not fit");
      table.add(cells, isChosen ? "chosen" : (tried.stepUs ? "" : "unfit"));
    }
    return table.finish();
  };
  constexpr size_t kShown = 10;
  Markup tables = tabulate(ArrayRef(sorted).take_front(kShown));
  if (sorted.size() > kShown)
    tables += folded(concat(sorted.size() - kShown, " more"),
                     tabulate(ArrayRef(sorted).drop_front(kShown)));
  return section("candidates", "Candidates", "What the planner tried, fastest first.", tables);
}

Markup reasons(const PlanSummary &plan) {
  return plan.reasons.empty() ? Markup()
                              : section("reasons", "Why this plan", "", list(plan.reasons));
}

Markup model(const PlanSummary &plan) {
  std::vector<std::string> lines = plan.notes;
  llvm::append_range(lines, describeTensors(plan));
  llvm::append_range(lines, describeTraffic(plan));
  llvm::append_range(lines, describeGeneration(plan));
  return section("model", "The model", "", list(lines));
}

} // namespace

std::string formatPlanAsHtml(const PlanSummary &plan, ArrayRef<Alternative> alternatives,
                             const std::string &title) {
  constexpr llvm::StringLiteral kMetadata = R"(
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
)";
  Markup head = Markup::literal(kMetadata) + tag("title", title + " - gpipe plan") +
                tag("style", Markup::literal(kStyleSheet));
  Markup header = tag("h1", title + tag("span", " on " + describeDevices(plan))) +
                  tag("p", describePlan(plan) + ".") +
                  tag("p", "caveat", "All times are predictions, not measurements.");
  Markup body = tag("header", header) + headlines(plan) + stages(plan) + timeline(plan) +
                reasons(plan) + comparison(alternatives) + costliestOps(plan) + candidates(plan) +
                model(plan);
  Markup page =
      Markup::element("html", {{"lang", "en"}}, tag("head", head) + tag("body", tag("main", body)));
  return "<!DOCTYPE html>\n" + page.str() + "\n";
}

} // namespace gpipe
