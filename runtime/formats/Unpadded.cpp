#include "formats/Unpadded.h"

#include "formats/Error.h"
#include "gpipe/contract/Names.h"

namespace gpipe {

std::string offsetsFor(const ArrayFile &file, const std::string &array) {
  std::string own(names::kOffsets), ofDecoder = concat(names::kDecoder, own);
  if ((array.starts_with(names::kDecoder) || array == names::kLabels) && file.contains(ofDecoder))
    return ofDecoder;
  return file.contains(own) ? own : "";
}

int64_t countSamples(const ArrayFile &file, const std::string &offsets) {
  ArrayType type = file.typeOf(offsets);
  if (type.shape.size() != 1 || type.shape[0] == 0 ||
      (type.element.kind != 'i' && type.element.kind != 'u'))
    throw Error("array ", quote(offsets), " of ", quote(file.path().string()), " is ", type.name(),
                ", and must list an integer for the start of each sample and one for the end");
  return type.shape[0] - 1;
}

} // namespace gpipe
