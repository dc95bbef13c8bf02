#include "Calibrate/Calibrate.h"
#include "commands/CommandLine.h"

int main(int argc, char **argv) {
  constexpr int64_t kMostSeconds = 3600;
  gpipe::CalibrateOptions options;
  CLI::App app("Measures this host's devices and links, for --devices.", "gpipe-calibrate");
  app.footer("Examples:\n  gpipe-calibrate -o host.json\n"
             "  gpipe-plan gpt.onnx --loss cross-entropy --devices host.json");
  app.add_option("-o,--output", options.output, "The device file to write")->required();
  app.add_option("--target", options.target, "What to measure (default: cuda if there are GPUs)")
      ->check(CLI::IsMember({"cpu", "cuda", "cuda-emulated"}));
  app.add_option("--precision", options.precision,
                 "That of your programs (default: all on the CPU, and bf16 on GPUs)")
      ->check(CLI::IsMember({"f32", "tf32", "bf16", "f16"}));
  app.add_option("--seconds", options.seconds, "About how long to take")
      ->check(gpipe::upTo(kMostSeconds))
      ->capture_default_str();
  CLI::Option *hosts =
      app.add_option("--hosts", options.hosts, "Describe this many hosts like this one")
          ->check(CLI::Range(2, 1024).description(""));
  app.add_option("--network", options.network,
                 "What `PROGRAM links --output` measured between hosts")
      ->needs(hosts);
  return gpipe::runCommandLine(app, argc, argv, [&] { gpipe::calibrate(options, std::cout); });
}
