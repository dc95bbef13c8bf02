#include "commands/Migration.h"

#include "comm/Processes.h"
#include "commands/Weights.h"
#include "core/Residents.h"
#include "formats/Adapters.h"
#include "formats/Error.h"
#include "formats/SourceChecksum.h"

#include <algorithm>

namespace gpipe::runtime {
namespace {

/// Adds to `added` each copy of a weight or of its adapter that `stored` lacks. In that file, all
/// their names follow `prefix`.
void addCopies(const gpipe_program &program, const std::shared_ptr<ArrayFile> &stored,
               const std::string &prefix, ArrayFile::Loaders &added) {
  for (const gpipe_optional_weight &weight : items(program.optional_weights))
    for (const char *suffix : {"", kAdapterA, kAdapterB}) {
      std::string name = concat(prefix, weight.name, suffix);
      std::string original = concat(prefix, weight.original, suffix);
      if (*weight.original && !stored->contains(name) && stored->contains(original))
        added[name] = [stored, original] { return stored->get(original); };
    }
}

/// A quantised matrix that `stored` has in the model's own tensors is taken from `compiled`.
void checkSources(const ArrayFile &stored, const ArrayFile &compiled) {
  for (const std::string &name : stored.names())
    if (compiled.contains(name + kSourceChecksum) &&
        !std::ranges::equal(sourceChecksumOf(stored.get(name)).span,
                            compiled.get(name + kSourceChecksum).bytes.span))
      throw Error(quote(stored.path().string()), " has other values in ", quote(name),
                  ", of a quantised matrix, than the model that was compiled; write them into the "
                  "model with gpipe-export, and compile that");
}

ArrayFile extend(const ArrayFile &stored, ArrayFile::Loaders added) {
  return added.empty() ? stored
                       : overlay(stored, {stored.path(), std::move(added), stored.origin()});
}

} // namespace

ArrayFile withOptionalWeights(const gpipe_program &program, const ArrayFile &stored,
                              const std::function<ArrayFile()> &base) {
  ArrayFile::Loaders added;
  addCopies(program, std::make_shared<ArrayFile>(stored), "", added);
  std::shared_ptr<ArrayFile> compiled;
  for (const gpipe_optional_weight &weight : items(program.optional_weights)) {
    if (*weight.original || stored.contains(weight.name))
      continue;
    if (!compiled)
      compiled = std::make_shared<ArrayFile>(base());
    if (compiled->contains(weight.name))
      added[weight.name] = [compiled, name = weight.name] { return compiled->get(name); };
  }
  if (!added.empty() && compiled)
    checkSources(stored, *compiled);
  return extend(stored, std::move(added));
}

ArrayFile withAllOptimizerState(const gpipe_program &program, const gpipe_pipeline &train,
                                const ArrayFile &stored) {
  auto prefixOf = [](const std::string &name) { return name.substr(0, name.find('/') + 1); };
  std::set<std::string> kinds, fresh;
  for (const std::string &name : stored.names())
    kinds.insert(prefixOf(name));

  ArrayFile::Loaders added;
  for (auto file = std::make_shared<ArrayFile>(stored); const std::string &kind : kinds)
    addCopies(program, file, kind, added);
  for (const gpipe_rank &rank : items(train.ranks))
    for (const gpipe_resident &resident : items(rank.residents)) {
      std::string name = resident.tensor.name;
      // A kind of state that no weight has is another optimizer's, which loading reports.
      if (resident.role != GPIPE_OPTIMIZER_STATE || !kinds.contains(prefixOf(name)) ||
          stored.contains(name) || added.contains(name))
        continue;
      fresh.insert(name.substr(prefixOf(name).size()));
      added[name] = [type = typeInFiles(resident)] {
        auto clear = [&](std::byte *to) { std::fill_n(to, type.byteCount(), std::byte{0}); };
        return Array{type, Bytes::make(type.byteCount(), clear)};
      };
    }
  if (!fresh.empty())
    warn(concat(quote(*fresh.begin()),
                fresh.size() > 1 ? concat(" and ", fresh.size() - 1, " more") : "",
                " did not train before the checkpoint, so the optimizer's state starts at zero"));
  return extend(stored, std::move(added));
}

bool isExportersConstant(std::string_view name) {
  return std::ranges::any_of(std::array{"val_", "lifted_tensor", "module.", "onnx::", "/"},
                             [&](const char *prefix) { return name.starts_with(prefix); });
}

} // namespace gpipe::runtime
