"""Checks a case's programs against its stored answers."""

from __future__ import annotations

import hashlib
from pathlib import Path

from gpipe_kit.answers import LOSS_TOLERANCE, MIXED_PRECISION_TOLERANCE, Answers, compare_losses
from gpipe_kit.cases import EXACT_VARIANTS, VARIANTS, Case
from gpipe_kit.host import BuiltProgram
from gpipe_kit.kit import Kit
from gpipe_kit.report import Failure, Report, Result
from gpipe_reference.tools import checkpoint_weights


def check_losses(result: Result, case: Case, program: BuiltProgram, is_exact: bool) -> None:
    answers = Answers.load(case.folder)
    losses = program.train(case.data, steps=len(answers.losses), lr=answers.lr)
    result.figures = {"losses": losses, "expected": answers.losses, "source": answers.source}
    tolerance = LOSS_TOLERANCE if is_exact else MIXED_PRECISION_TOLERANCE
    result.summary = f"{compare_losses(losses, answers.losses, tolerance)} from {answers.source}"


def check_variant(report: Report, case: Case, variant: str, program: BuiltProgram) -> None:
    answers, name = Answers.load(case.folder), f"{case.name} {variant}"
    is_exact = "precision" not in VARIANTS.get(variant, {})
    with report.check(f"{name} losses") as result:
        check_losses(result, case, program, is_exact)
    if is_exact:
        with report.check(f"{name} inference") as result:
            result.summary = answers.compare_output(program.infer(case.data))
        with report.check(f"{name} gradients") as result:
            result.summary = answers.compare_gradients(program.gradients(case.data))


def run(kit: Kit) -> None:
    runs = kit.programs([(case, x) for case in kit.cases for x in kit.contents["variants"]])
    with kit.pool() as pool:
        list(pool.map(lambda each: check_variant(kit.report, *each), runs))


def train_bits(case: Case, program: BuiltProgram) -> dict[str, str]:
    """A digest of the losses, and of each weight after training."""
    answers, checkpoint = Answers.load(case.folder), Path(f"{program.path}.checkpoint")
    losses = program.train(
        case.data, steps=len(answers.losses), lr=answers.lr, checkpoint=checkpoint, overwrite=True
    )
    weights = checkpoint_weights(checkpoint).items()
    digests = {key: hashlib.sha256(array.tobytes()).hexdigest() for key, array in weights}
    return {"the losses": repr(losses)} | digests


def compare_plans(kit: Kit) -> None:
    runs = kit.programs([(case, x) for case in kit.cases for x in EXACT_VARIANTS])
    with kit.pool() as pool:
        bits = {(case.name, x): pool.submit(train_bits, case, program) for case, x, program in runs}
        for case in kit.cases:
            with kit.report.check(f"{case.name} same bits in both plans") as result:
                first, second = (bits[case.name, x].result() for x in EXACT_VARIANTS)
                if others := sorted(x for x in first | second if first.get(x) != second.get(x)):
                    raise Failure(f"{len(others)} of {len(first)} differ: {', '.join(others[:5])}")
                result.summary = f"the losses and {len(first) - 1} weights"
