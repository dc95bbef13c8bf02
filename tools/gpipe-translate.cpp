#include "Driver/Translate.h"
#include "commands/CommandLine.h"

int main(int argc, char **argv) {
  using gpipe::Translation;
  gpipe::TranslateOptions options;
  CLI::App app("Runs the compiler's first and last steps alone; gpipe-opt runs those between.",
               "gpipe-translate");
  app.footer("Example:\n  gpipe-translate --import-onnx gpt.onnx --micro-batch-size 2 |\n"
             "    gpipe-opt --gpipe-pipeline='loss=cross-entropy stages=2 batch=8' |\n"
             "    gpipe-translate --emit-cuda");
  app.add_option("input", options.input, "The ONNX file, or IR (default: standard input)");
  app.add_option("-o,--output", options.output, "The file to write (default: standard output)");

  CLI::Option_group *steps = app.add_option_group("Steps");
  steps->require_option(1);
  for (auto [flag, translation, summary] : {
           std::tuple{"--import-onnx", Translation::ImportOnnx, "An ONNX model to the nn dialect"},
           {"--parse-onnx-text", Translation::ParseOnnxText, "ONNX's text format to an ONNX file"},
           {"--emit-host", Translation::EmitHost, "Allocated programs to C that calls the runtime"},
           {"--emit-cuda", Translation::EmitCuda, "Kernels to CUDA C++"},
           {"--emit-cpu-object", Translation::EmitCpuObject,
            "Vectorised kernels to an object file"},
           {"--list-onnx-ops", Translation::ListOnnxOps, "A table of the ONNX ops that import"},
       })
    steps->add_flag_callback(
        flag, [&options, chosen = translation] { options.translation = chosen; }, summary);

  app.option_defaults()->group("Importing");
  app.add_option("--micro-batch-size", options.microBatchSize,
                 "Samples (default: the model's fixed batch, or 1)")
      ->check(gpipe::upTo(1 << 24));
  app.add_option("--dim", options.dimensions, "Binds a symbolic dimension; repeatable")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
  app.add_flag("--for-training", options.trains,
               "Also make @train, if dropout or batch normalisation is in training mode");
  app.add_flag("--mlir-print-debuginfo", options.printLocations,
               "Print each op's ONNX node, as its location");

  return gpipe::runCommandLine(app, argc, argv, [&] {
    gpipe::cleanUpOnSignals();
    gpipe::translate(options);
  });
}
