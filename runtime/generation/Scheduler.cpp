#include "generation/Scheduler.h"

#include <random>
#include <utility>

namespace gpipe::runtime {

/// It follows from the seed and the token's number alone.
static Draw drawFor(const SamplingOptions &options, int64_t token) {
  std::array<uint32_t, 2> keys{};
  std::seed_seq{options.seed, options.seed >> 32U, static_cast<uint64_t>(token)}.generate(
      keys.begin(), keys.end());
  return {options.temperature, options.topP,
          static_cast<int32_t>(std::min<int64_t>(options.topK, INT32_MAX)), keys[0], keys[1]};
}

Scheduler::Scheduler(const gpipe_pipeline &pipeline)
    : sizes(pipeline.generation), stages(pipeline.ranks.count),
      hasEncoder(std::ranges::any_of(items(pipeline.inputs),
                                     [](const gpipe_port &port) {
                                       return port.source == GPIPE_PACKING &&
                                              port.tensor.name == names::kEncodedSlot;
                                     })),
      replicas(replicasOf(pipeline)) {
  for (Replica &replica : replicas) {
    for (int64_t slot = sizes.slots; slot > 0; --slot)
      replica.freeSlots.push_back(slot);
    for (auto page = static_cast<int32_t>(sizes.pages); page-- > 0;)
      replica.freePages.push_back(page);
  }
}

void Scheduler::add(int64_t number, GenerationRequest request) {
  sequences[number] = {number, std::ssize(request.prompt), std::move(request.prompt),
                       std::move(request.encoderInputs), std::move(request.options)};
  waiting.insert(number);
}

void Scheduler::release(Sequence &sequence) {
  if (sequence.slot == 0)
    return;
  Replica &replica = replicas[sequence.replica];
  replica.bySlot.erase(sequence.slot);
  std::erase(replica.ready, &sequence);
  replica.freeSlots.push_back(std::exchange(sequence.slot, 0));
  replica.freePages.insert(replica.freePages.end(), sequence.pages->rbegin(),
                           sequence.pages->rend());
  sequence.planned = 0;
}

void Scheduler::cancel(int64_t number) {
  if (auto found = sequences.find(number); found != sequences.end())
    release(found->second);
  sequences.erase(number);
  waiting.erase(number);
}

void Scheduler::restart() {
  for (Replica &replica : replicas)
    while (!replica.bySlot.empty()) {
      Sequence &sequence = *replica.bySlot.begin()->second;
      release(sequence);
      waiting.insert(sequence.number);
    }
}

void Scheduler::admit(std::span<GenerationStep> steps) {
  for (; !waiting.empty(); waiting.erase(waiting.begin())) {
    Sequence &sequence = sequences.at(*waiting.begin());
    // The last token is never read.
    int64_t pages = pagesFor(std::min(sequence.promptLength - 1 +
                                          std::min(sequence.options.mostNewTokens, sizes.context),
                                      sizes.context));
    Replica *emptiest = nullptr;
    for (Replica &replica : replicas)
      if (replica.freeSlots.size() > (emptiest ? emptiest->freeSlots.size() : 0) &&
          std::ssize(replica.freePages) >= pages &&
          steps[&replica - replicas.data()].encodedSlot == 0)
        emptiest = &replica;
    if (!emptiest)
      return;

    sequence.replica = emptiest - replicas.data();
    sequence.slot = emptiest->freeSlots.back();
    emptiest->freeSlots.pop_back();
    sequence.pages = std::make_shared<const Pages>(emptiest->freePages.rbegin(),
                                                   emptiest->freePages.rbegin() + pages);
    emptiest->freePages.resize(emptiest->freePages.size() - pages);
    emptiest->bySlot[sequence.slot] = &sequence;
    emptiest->ready.push_back(&sequence);
    if (hasEncoder) {
      steps[sequence.replica].encodedSlot = static_cast<int32_t>(sequence.slot);
      steps[sequence.replica].encoderInputs = sequence.encoderInputs;
    }
  }
}

/// A chunk need not wait for the one before it, since each stage takes the steps in order.
void Scheduler::addRows(Sequence &sequence, GenerationStep &step) const {
  for (; sequence.planned < std::ssize(sequence.tokens) && std::ssize(step.tokens) < sizes.rows;
       ++sequence.planned) {
    step.tokens.push_back(sequence.tokens[sequence.planned]);
    step.slots.push_back(sequence.slot);
    step.positions.push_back(sequence.planned);
  }
  step.pages[sequence.slot] = sequence.pages;
  if (sequence.planned < std::ssize(sequence.tokens))
    return;
  step.sources.push_back(std::ssize(step.tokens) - 1);
  step.draws.push_back(drawFor(sequence.options, sequence.newTokens()));
}

/// Those that decode come first, so that a long prompt does not hold them up.
void Scheduler::chooseRows(Replica &replica, GenerationStep &step) const {
  // Each stage gets its share of the requests to work on.
  int64_t share = (std::ssize(replica.bySlot) + stages - 1) / stages;
  for (bool decodes : {true, false})
    for (Sequence *sequence : replica.ready) {
      int64_t left = std::ssize(sequence->tokens) - sequence->planned;
      if ((decodes ? left == 1 && std::ssize(step.sources) < share : left > 1) &&
          std::ssize(step.tokens) < sizes.rows)
        addRows(*sequence, step);
    }
  std::erase_if(replica.ready,
                [](const Sequence *x) { return x->planned == std::ssize(x->tokens); });
  step.newTokens.resize(step.sources.size());
}

bool Scheduler::plan(std::span<GenerationStep> steps) {
  std::ranges::fill(steps, GenerationStep());
  admit(steps);
  for (size_t replica = 0; replica < replicas.size(); ++replica)
    chooseRows(replicas[replica], steps[replica]);
  return std::ranges::any_of(steps,
                             [](const GenerationStep &step) { return !step.tokens.empty(); });
}

Ending Scheduler::endingOf(const Sequence &sequence) const {
  const std::vector<int64_t> &stops = sequence.options.stopTokens;
  if (sequence.tokens.back() < 0)
    return Ending::NotFinite;
  if (std::ranges::find(stops, sequence.tokens.back()) != stops.end())
    return Ending::StopToken;
  if (sequence.newTokens() == sequence.options.mostNewTokens)
    return Ending::MostTokens;
  return std::ssize(sequence.tokens) > sizes.context ? Ending::Context : Ending::None;
}

void Scheduler::finish(std::span<const GenerationStep> steps, std::deque<NewToken> &tokens) {
  for (size_t replica = 0; replica < replicas.size(); ++replica) {
    const GenerationStep &step = steps[replica];
    for (size_t row = 0; row < step.sources.size(); ++row) {
      Sequence &sequence = *replicas[replica].bySlot.at(step.slots[step.sources[row]]);
      sequence.tokens.push_back(step.newTokens[row]);
      tokens.push_back({sequence.number, step.newTokens[row], endingOf(sequence)});
      if (tokens.back().ending == Ending::None)
        replicas[replica].ready.push_back(&sequence);
      else
        cancel(tokens.back().request);
    }
  }
}

} // namespace gpipe::runtime
