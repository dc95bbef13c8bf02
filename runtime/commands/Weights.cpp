#include "commands/Weights.h"

#include "comm/Processes.h"
#include "commands/Migration.h"
#include "core/Residents.h"
#include "formats/Adapters.h"
#include "formats/Checksum.h"

#include <iostream>

namespace gpipe::runtime {
namespace {

bool isAdapter(const std::string &name) {
  return name.ends_with(kAdapterA) || name.ends_with(kAdapterB);
}

void checkGraph(const gpipe_program &program, const Checkpoint &checkpoint, bool resumes) {
  auto schemeOf = [](std::string_view key) { return key.substr(0, key.find(':') + 1); };
  bool isOfOtherScheme = schemeOf(checkpoint.graph) != schemeOf(program.graph);
  bool isKnown = !checkpoint.graph.empty() && *program.graph && !isOfOtherScheme;
  if (isKnown ? checkpoint.graph == program.graph : !resumes)
    return;
  std::string file = quote(checkpoint.weights.path().string());
  auto refusal = [&](const std::string &reason) {
    return Error(file, " is from another model: ", reason,
                 "; to start from its tensors all the same, give that file to --weights");
  };
  std::set<std::string> own = weightsOf(program);
  for (const gpipe_optional_weight &weight : items(program.optional_weights))
    own.insert(weight.name);
  for (const std::string &name : checkpoint.weights.names())
    if (!own.contains(name) && !(isOfOtherScheme && isExportersConstant(name)))
      throw refusal("this one has no tensor " + quote(name));
  if (isKnown && resumes)
    throw refusal("their ops differ");
  if (isKnown)
    warn(file + " is from another model, or another export of this one: their ops differ");
}

void checkAdapters(const gpipe_program &program, const ArrayFile &adapters) {
  std::set<std::string> names = weightsOf(program), own = names;
  for (const std::string &name : adapters.names())
    names.insert(name);
  for (const std::string &name : names)
    if (isAdapter(name) && own.contains(name) != adapters.contains(name))
      throw Error(quote(adapters.path().string()),
                  " is from another model or another --lora: only ",
                  own.contains(name) ? "the program" : "it", " has ", quote(name));
}

ArrayFile openOwnWeights(const gpipe_program &program, const fs::path &path) {
  // A file without a key was put there by hand, or is older than keys.
  ArrayFile weights(path);
  if (!weights.weightsKey().empty() && *program.weights_key &&
      weights.weightsKey() != program.weights_key)
    throw Error(quote(path.string()),
                " was compiled from another model, or other weights, than the program; compile "
                "again, or to use its tensors all the same, give it to --weights");
  return weights;
}

} // namespace

std::set<std::string> weightsOf(const gpipe_program &program) {
  std::set<std::string> names;
  for (const gpipe_pipeline &pipeline : items(program.pipelines))
    for (const gpipe_rank &rank : items(pipeline.ranks))
      for (const gpipe_resident &resident : items(rank.residents))
        if (isWeight(resident))
          names.insert(resident.tensor.name);
  return names;
}

std::set<std::string> frozenWeightsOf(const gpipe_program &program) {
  std::set<std::string> names = weightsOf(program);
  if (const gpipe_pipeline *train = tryFindPipeline(program, names::kTrain))
    for (const gpipe_rank &rank : items(train->ranks))
      for (const gpipe_resident &resident : items(rank.residents))
        if (resident.role == GPIPE_TRAINED)
          names.erase(resident.tensor.name);
  return names;
}

std::vector<LazyArray> frozenWeightsToSave(const gpipe_program &program, const ArrayFile &weights) {
  std::vector<LazyArray> arrays;
  for (const std::string &name :
       program.trains_adapters ? std::set<std::string>{kAdapterScale} : frozenWeightsOf(program))
    if (weights.contains(name)) {
      Array array = weights.get(name);
      arrays.push_back({name, array.type, [array] { return array.bytes; }});
    }
  return arrays;
}

ArrayFile overlay(const ArrayFile &top, const ArrayFile &base) {
  ArrayFile::Loaders loaders;
  for (const ArrayFile *layer : {&base, &top})
    for (auto file = std::make_shared<ArrayFile>(*layer); const std::string &name : file->names())
      loaders[name] = [file, name] { return file->get(name); };
  bool isInFiles = !top.origin().empty() && !base.origin().empty();
  return {top.path(), std::move(loaders), isInFiles ? top.origin() + base.origin() : ""};
}

void agreeOnArrays(std::string_view what, const ArrayFile &arrays) {
  if (!Processes::current() || (allAgree(arrays.origin()) && !arrays.origin().empty()))
    return;
  std::string contents;
  failTogether([&] {
    for (const std::string &name : arrays.names()) {
      Array array = arrays.get(name);
      contents += concat(name, array.type.name(), checksumOf(array.bytes), ";");
    }
  });
  agreeOn(what,
          concat("checksum ", std::hex, extendChecksum(0, std::as_bytes(std::span(contents)))));
}

void agreeOnCheckpoint(const RunState &saved) {
  agreeOn("step to resume from", concat(saved.step));
  agreeOn("checkpoint", concat("checksum ", std::hex, saved.manifestChecksum));
}

ArrayFile weightsFrom(const gpipe_program &program, const Checkpoint &checkpoint, bool resumes,
                      const std::function<ArrayFile()> &base) {
  if (!checkpoint.warning.empty())
    warn(checkpoint.warning);
  ArrayFile stored = withOptionalWeights(program, checkpoint.weights, base);
  std::string file = quote(stored.path().string());
  bool holdsAdapters = stored.contains(kAdapterScale);
  if (holdsAdapters && !program.trains_adapters)
    throw Error(file, " holds LoRA adapters; compile the model with the same --lora, or merge them "
                      "with gpipe-export");
  if (resumes && !holdsAdapters && program.trains_adapters)
    throw Error(file, " holds no LoRA adapters; to adapt its weights, give it to --weights");
  checkGraph(program, checkpoint, resumes);
  if (!program.trains_adapters)
    return stored;
  if (holdsAdapters)
    checkAdapters(program, stored);
  ArrayFile rest = base(), all = overlay(stored, rest);
  auto read = [&](const std::string &name) {
    return all.contains(name) ? all.get(name).bytes : Bytes();
  };
  failTogether([&] { // The others' weights are compared with the leader's.
    if (std::string difference =
            isLeader() ? describeOtherBase(checkpoint, checkpoint.graph == program.graph, read)
                       : "";
        !difference.empty())
      throw Error(
          file, " is from another model: its adapters were trained on other weights than those of ",
          quote(rest.path().string()), " (", difference, ")");
  });
  for (const std::string &name : weightsOf(program))
    if (!holdsAdapters && !isAdapter(name) && name != kAdapterScale)
      stored.typeOf(name); // Throws if it is missing, lest a stranger's file be passed over.
  return all;
}

ArrayFile weightsFrom(const gpipe_program &program, const fs::path &path, const fs::path &own) {
  auto compiled = [&] { return openOwnWeights(program, own); };
  ArrayFile weights = path.empty()
                          ? compiled()
                          : weightsFrom(program, readWeights(path), /*resumes=*/false, compiled);
  agreeOnArrays("weights", weights);
  return weights;
}

} // namespace gpipe::runtime
