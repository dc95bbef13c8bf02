// The training loop.

#include "comm/Processes.h"
#include "commands/Progress.h"
#include "commands/Settings.h"
#include "commands/StepLog.h"
#include "commands/Validation.h"
#include "commands/WeightCopies.h"
#include "commands/Weights.h"

#include <iomanip>

namespace gpipe::runtime {
namespace {

using Order = DataPosition::Order;

std::string logFields(const StepResult &result, bool hasSchedule) {
  std::string fields = ", \"loss\": " + formatExactly(result.loss);
  if (hasSchedule)
    fields += ", \"lr\": " + formatExactly(result.learningRate);
  if (result.gradientNorm)
    fields += ", \"grad_norm\": " + formatExactly(*result.gradientNorm);
  if (result.lossScale)
    fields += ", \"loss_scale\": " + formatExactly(*result.lossScale) +
              ", \"skipped\": " + (result.updated ? "false" : "true");
  return fields;
}

/// Puts the data where the checkpoint left it. Returns the run's last step.
int64_t arrangeData(DataSet &data, const TrainingOptions &training, const RunState &resumed) {
  Sampler &sampler = data.sampler();
  const std::optional<DataPosition> &position = resumed.data;
  bool isOtherData = position && position->samples != data.samples();
  if (position)
    sampler.continueFrom(resumed.step, {position->epoch, isOtherData ? 0 : position->offset});
  // Version 1 has no seed, and its order was always a table.
  bool wasTabulated = position ? position->order == Order::Tabulated && !isOtherData
                               : resumed.step > 0 && !resumed.seed;
  if (training.shuffle.value_or(!position || position->order != Order::Stored))
    sampler.shuffleWith(training.seed, wasTabulated);

  int64_t total = training.steps > 0 ? training.steps : sampler.endOfEpochs(training.epochs);
  std::string change = !isOtherData ? ""
                                    : concat("the checkpoint was trained on ", position->samples,
                                             " samples, and the data has ", data.samples());
  // Without a position, it is not known whether these are the epochs that were done.
  if (total <= resumed.step && (isOtherData || (!position && training.epochs > 0)))
    throw SharedError(change, isOtherData ? "; " : "",
                      "there is no step to take, since --steps and "
                      "--epochs count from the start, and the checkpoint is at step ",
                      resumed.step, ", after ", sampler.placeOf(resumed.step).epoch,
                      " whole epochs; ask for more, or start a new run from it with --weights");
  if (isOtherData)
    warn(concat(change, "; epoch ", position->epoch + 1, " starts at the beginning of those"));
  return total;
}

void refuseToReplace(const fs::path &folder) {
  if (std::string newest = FolderContents(folder).newest; !newest.empty())
    throw Error(quote(folder.string()), " holds ", newest,
                " of an earlier run; add --resume to go on from it, or --overwrite to replace it");
}

class Trainer {
public:
  /// `training` has the checkpoint's settings by now.
  Trainer(const gpipe_program &program, const Run &run, const CommonOptions &options,
          const TrainingOptions &training, int64_t total, int64_t scheduleEnd,
          const std::optional<Checkpoint> &resumed)
      : run(run), sampler(run.data.sampler()), options(options), training(training), total(total),
        stepper(program, run.pipeline, run.executor, training, scheduleEnd) {
    if (!training.validation.empty())
      validation.emplace(program, run.executor, training.validation);
    auto initial = [&] { return weightsFrom(program, options.weights, options.ownWeights); };
    if (resumed) {
      stepper.restore(*resumed, initial);
      savedStep = resumedStep = resumed->step;
      libraryRun = resumed->run;
    } else {
      stepper.start(initial());
    }
    if (!saves())
      return;
    failTogether([&] { isLeader() ? prepareToSave(program) : void(); });
    saver.emplace(run.pipeline, run.executor);
  }

  void train() {
    try {
      takeSteps();
      finishSaving();
    } catch (Interrupted &interrupted) {
      finishSaving();
      // A run that has learnt nothing leaves the folder's checkpoint alone.
      if (saves() && (hasUnsavedSteps || !(savedStep || training.overwrite)))
        save();
      finishSaving();
      interrupted.note = whatIsSaved();
      throw;
    } catch (const std::exception &error) {
      bool allHaveIt = !Processes::current() || dynamic_cast<const SharedError *>(&error);
      std::string message = describeFailure(error);
      if (allHaveIt)
        message += saveAfterError();
      if (savedStep)
        message += "; " + whatIsSaved();
      if (allHaveIt)
        throw SharedError(message);
      throw Error(message);
    }
  }

private:
  bool saves() const { return !training.checkpoint.empty(); }

  std::string whatIsSaved() const {
    return savedStep ? concat(quote(training.checkpoint.string()), " holds step ", *savedStep) : "";
  }

  void prepareToSave(const gpipe_program &program) {
    writer = std::make_shared<CheckpointWriter>(
        training.checkpoint, training.checkpointsKept.value_or(CheckpointWriter::kUsuallyKept));
    if (training.overwrite)
      writer->replaceEarlier();
    else if (!resumedStep) // Another run may have ended there while this one was starting.
      refuseToReplace(training.checkpoint);
    stepper.setLoadedWeights(
        owningSavedWeights(program, stepper.loadedWeights(), training.checkpoint));
    stepper.prepareToSave();
  }

  /// Returns what the error's message must add.
  std::string saveAfterError() try {
    if (saves() && hasUnsavedSteps && run.executor.holdsWholeStep())
      save();
    finishSaving();
    return "";
  } catch (const std::exception &error) {
    return concat("; then, ", describeFailure(error));
  }

  void takeSteps() {
    std::optional<StepLog> log;
    failTogether([&] { log.emplace(options.log, resumedStep); });
    Progress progress(total);
    if (!saves())
      warn("without --checkpoint, the trained weights are thrown away when the run ends");
    if (stepper.stepsTaken() >= total)
      progress.note(concat("no step is left to take: ", whatIsSaved()));
    while (stepper.stepsTaken() < total) {
      StepResult result = takeStep();
      int64_t step = stepper.stepsTaken();
      hasUnsavedSteps = true;
      double seconds = log->lap();
      progress.report(step, result.loss, seconds, run.data.samplesIn(step - 1));
      std::string fields = logFields(result, stepper.hasSchedule());
      std::exception_ptr failure;
      try {
        if (validatesAfter(step)) {
          if (saves() && step == total) // The last validation puts nothing at risk.
            save();
          if (step == total)
            finishSaving();
          fields += validate(progress);
          log->lap();
        }
      } catch (...) {
        failure = std::current_exception();
      }
      failTogether([&] { log->record(step, seconds, fields); });
      if (failure)
        std::rethrow_exception(failure);
      if (saver && saver->isUnderWay() && saver->isReady())
        finishSaving();
      bool due = training.checkpointEvery && step % *training.checkpointEvery == 0;
      if (saves() && hasUnsavedSteps && (due || step == total))
        save();
      stopIfInterrupted();
    }
  }

  StepResult takeStep() {
    int64_t batch = stepper.stepsTaken();
    try {
      return stepper.step(feedOf(run.data), /*keepsWeights=*/saves());
    } catch (const LossNotFinite &error) {
      std::string cause;
      failTogether([&] { cause = run.data.findNonFinite(batch); });
      throw SharedError(error.where, ", in epoch ", sampler.placeOf(batch).epoch + 1, ": ",
                        cause.empty()
                            ? "its batch is finite, so try a lower --lr, or --clip-norm, and look "
                              "for a division by zero or the root of zero in the model"
                            : cause);
    } catch (const BadIndex &error) {
      failTogether([&] { run.data.checkUnchanged(); });
      throw SharedError(error.what(), ", at step ", batch + 1, ", which has ",
                        run.data.describeBatch(batch));
    }
  }

  bool validatesAfter(int64_t step) const {
    bool due = training.validateEvery > 0 ? step % training.validateEvery == 0
                                          : sampler.placeOf(step).offset == 0;
    return validation && (due || step == total);
  }

  /// Returns the fields for the log.
  std::string validate(const Progress &progress) {
    LossSums sums = validation->evaluate();
    std::string fields = ", \"val_loss\": " + formatExactly(sums.mean());
    std::string line = concat("validation after step ", stepper.stepsTaken(), "  loss ", std::fixed,
                              std::setprecision(4), sums.mean());
    if (sums.correct) {
      fields += ", \"val_accuracy\": " + formatExactly(sums.accuracy());
      line += concat("  accuracy ", std::fixed, std::setprecision(2), 100 * sums.accuracy(), "%");
    }
    progress.note(line);
    return fields;
  }

  void finishSaving() {
    if (!saver || !saver->isUnderWay())
      return;
    saver->finish();
    savedStep = stepUnderWay;
  }

  void save() {
    finishSaving();
    auto [epoch, offset] = sampler.placeOf(stepper.stepsTaken());
    Order shuffled = sampler.tabulates() ? Order::Tabulated : Order::Computed;
    DataPosition position{run.data.samples(), epoch, offset,
                          sampler.isShuffled() ? shuffled : Order::Stored};
    hasUnsavedSteps = false; // A save that fails is not tried again.
    stepper.save(*saver, writer,
                 {.data = position,
                  .savesEvery = training.checkpointEvery,
                  .savesKept = training.checkpointsKept,
                  .run = libraryRun});
    stepUnderWay = stepper.stepsTaken();
  }

  const Run &run;
  Sampler &sampler;
  const CommonOptions &options;
  const TrainingOptions &training;
  int64_t total;
  Stepper stepper;
  std::optional<Validation> validation;
  /// Only the leader has one.
  std::shared_ptr<CheckpointWriter> writer;
  std::optional<Saver> saver;
  int64_t stepUnderWay = 0;
  /// The step of the folder's checkpoint, and of the one that this run began with.
  std::optional<int64_t> savedStep, resumedStep;
  std::optional<uint64_t> libraryRun;
  bool hasUnsavedSteps = false;
};

} // namespace

void train(const gpipe_program &program, const CommonOptions &options,
           const TrainingOptions &given) {
  const gpipe_pipeline &pipeline = findPipeline(program, names::kTrain);
  bool saves = !given.checkpoint.empty();
  std::optional<Checkpoint> resumed;
  failTogether([&] {
    if (given.resume)
      resumed = readCheckpoint(given.checkpoint);
    else if (saves && !given.overwrite && isLeader())
      refuseToReplace(given.checkpoint);
  });
  RunState saved = resumed ? RunState(*resumed) : RunState();
  agreeOnCheckpoint(saved);

  TrainingOptions training = given;
  if (resumed)
    static_cast<StepOptions &>(training) = resumeSettings(given, saved, pipeline);
  training.seed = given.givenSeed.value_or(saved.seed.value_or(0));
  training.checkpointEvery = given.checkpointEvery ? given.checkpointEvery : saved.savesEvery;
  training.checkpointsKept = given.checkpointsKept ? given.checkpointsKept : saved.savesKept;

  auto takeSteps = [&](const Run &run) {
    int64_t total = arrangeData(run.data, training, saved);
    Trainer trainer(program, run, options, training, total, resumeScheduleEnd(given, saved, total),
                    resumed);
    resumed.reset(); // A file that is mapped keeps its room on the disk after it is removed.
    trainer.train();
  };
  // A run that saves has each update wait until the step is known to be good.
  withRun(program, names::kTrain, options, takeSteps,
          {.measuresGradients = training.clipNorm.has_value(),
           .survivesBadData = saves,
           .validates = !training.validation.empty()});
}

} // namespace gpipe::runtime
