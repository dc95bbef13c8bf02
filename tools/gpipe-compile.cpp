#include "ModelFlags.h"

int main(int argc, char **argv) {
  return gpipe::runModelTool(
      {"gpipe-compile", "Compiles an ONNX model into a pipelined program that infers and trains.",
       "  gpipe-compile bert.onnx --dim sequence_length=128 -o bert\n"
       "  gpipe-compile gpt.onnx --loss cross-entropy --stages 4 --batch 32 --target cuda",
       gpipe::compileModel},
      argc, argv);
}
