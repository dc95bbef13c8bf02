#include "Export/Export.h"
#include "commands/CommandLine.h"

int main(int argc, char **argv) {
  gpipe::fs::path model, checkpoint, output;
  gpipe::ExportOptions options;
  CLI::App app("Writes trained weights back into an ONNX model, and merges LoRA's adapters.",
               "gpipe-export");
  app.footer("Example:\n  gpipe-export gpt.onnx checkpoints -o tuned.onnx");
  app.add_option("model", model, "The ONNX file that was compiled")->required();
  app.add_option("checkpoint", checkpoint, "A checkpoint folder or safetensors file")->required();
  app.add_option("-o,--output", output, "The ONNX file to write")->required();
  app.add_flag("--for-inference", options.forInference,
               "Turns dropout off, and has batch normalisation use its running statistics");
  return gpipe::runCommandLine(app, argc, argv, [&] {
    gpipe::cleanUpOnSignals();
    gpipe::OnnxFile file(model);
    gpipe::Checkpoint weights = gpipe::readWeights(checkpoint);
    // A lone file may come from elsewhere, and hold more than the model needs.
    options.needsAllTensors = gpipe::fs::is_directory(checkpoint);
    for (const std::string &note : gpipe::exportModel(file, weights, output, options))
      std::cerr << note << "\n";
  });
}
