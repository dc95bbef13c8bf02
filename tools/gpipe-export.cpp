#include "core/CommandLine.h"
#include "formats/Checkpoint.h"
#include "gpipe/Import/OnnxFile.h"

int main(int argc, char **argv) {
  gpipe::fs::path model, checkpoint, output;
  CLI::App app("Writes trained weights back into an ONNX model.", "gpipe-export");
  app.footer("Example:\n  gpipe-export gpt.onnx checkpoints -o tuned.onnx");
  app.add_option("model", model, "The ONNX file that was compiled")->required();
  app.add_option("checkpoint", checkpoint, "A checkpoint folder or safetensors file")->required();
  app.add_option("-o,--output", output, "The ONNX file to write")->required();
  return gpipe::runCommandLine(app, argc, argv, [&] {
    gpipe::OnnxFile(model).writeWith(gpipe::openWeights(checkpoint), output);
  });
}
