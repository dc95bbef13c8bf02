#include "library/Engine.h"

namespace gpipe::library {

using namespace runtime;

Engine::Engine(const gpipe_program &program, const gpipe_pipeline &pipeline,
               const PlatformOptions &options, bool measuresGradients) {
  try {
    onOwnThread([&] {
      platform = openPlatform(pipeline, options);
      session.reset(new Session{program, pipeline, *platform, options, observers, measuresGradients,
                                /*survivesBadData=*/true});
      executor.emplace(*session);
    });
  } catch (...) {
    close();
    throw;
  }
}

Engine::~Engine() { close(); }

void Engine::close() {
  onOwnThread([this] {
    executor.reset();
    session.reset();
    platform.reset();
  });
}

void Engine::run(const std::function<void(Executor &)> &action) {
  onOwnThread([&] { action(*executor); });
}

void Engine::onOwnThread(const std::function<void()> &action) {
  callerAndOwn.run([&](int member) {
    if (member == 1)
      action();
  });
}

} // namespace gpipe::library
