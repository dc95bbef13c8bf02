#include "ModelFlags.h"

int main(int argc, char **argv) {
  return gpipe::runModelTool(
      {"gpipe-plan", "Prints the plan that gpipe-compile would follow, and compiles nothing.",
       "  gpipe-plan gpt.onnx --loss cross-entropy --stages 4 --plan plan.json", gpipe::planModel},
      argc, argv);
}
