target_sources(gpipe_runtime_core PRIVATE
  Flags.cpp Generation.cpp Inference.cpp Links.cpp LossScale.cpp Main.cpp Migration.cpp Optimizer.cpp OutputArchive.cpp Progress.cpp
  Run.cpp Settings.cpp StepLog.cpp Stepper.cpp Training.cpp Validation.cpp WeightCopies.cpp
  Weights.cpp)
