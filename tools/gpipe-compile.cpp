#include "ModelFlags.h"

#include <iostream>

/// The program is the result, so a reader that has left, such as `head`, does not undo it.
static void compile(const gpipe::CompileOptions &options, std::ostream &out) {
  gpipe::compileModel(options, out);
  if (!out.flush())
    std::cerr << "warning: the files are written, but standard output did not take the plan\n";
  out.clear();
}

int main(int argc, char **argv) {
  return gpipe::runModelTool(
      {"gpipe-compile", "Compiles an ONNX model into a pipelined program that infers and trains.",
       "  gpipe-compile bert.onnx --dim sequence_length=128 -o bert\n"
       "  gpipe-compile gpt.onnx --loss cross-entropy --stages 4 --batch 32 --target cuda",
       compile},
      argc, argv);
}
