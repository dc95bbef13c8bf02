"""Trains a convolutional network with batch normalisation from scratch, in gpipe and in PyTorch.

The data comes with scikit-learn: 1,797 images from "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998).
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import sklearn.datasets
import torch
from shell import TOOLS, run
from torch import nn

TEST_IMAGES, BATCH, RATE = 500, 64, 3e-3

Data = dict[str, np.ndarray]


def make_data() -> tuple[Data, Data]:
    """Both trainers take the images in this order."""
    digits = sklearn.datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    test, training = (
        {"image": images[x], "labels": labels[x]} for x in np.split(order, [TEST_IMAGES])
    )
    return training, test


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    torch.manual_seed(0)
    features = [*block(1, 16), *block(16, 16), nn.MaxPool2d(2), *block(16, 32), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 2 * 2, 10))


def export(network: nn.Module, path: Path) -> None:
    torch.onnx.export(
        network,
        (torch.zeros(2, 1, 8, 8),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,  # Or the fresh layers' equal weights are merged.
    )


def train_in_pytorch(network: nn.Module, data: Data, epochs: int) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), RATE)
    images, labels = (torch.tensor(data[name]).split(BATCH) for name in ["image", "labels"])
    for _ in range(epochs):
        for x, y in zip(images, labels, strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files that it writes")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)
    work = options.folder.resolve()
    work.mkdir(parents=True, exist_ok=True)
    model, program, tuned = work / "digits.onnx", work / "digits", work / "trained.onnx"
    train_file, test_file = work / "train.npz", work / "test.npz"
    checkpoint, answers = work / "checkpoint", work / "answers.npz"

    training, test = make_data()
    np.savez(train_file, allow_pickle=False, **training)
    np.savez(test_file, allow_pickle=False, **test)
    export(make_network(), model)
    flags = ["--loss", "cross-entropy", "--optimizer", "adamw", "--stages", 2, "--batch", BATCH]
    run(TOOLS / "gpipe-compile", model, *flags, "-o", program)
    flags = [
        "--epochs",
        options.epochs,
        "--no-shuffle",
        "--lr",
        RATE,
        "--checkpoint",
        checkpoint,
        "--overwrite",
    ]
    run(program, "train", "--data", train_file, *flags)
    run(program, "infer", "--data", test_file, "--weights", checkpoint, "--output", answers)
    run(TOOLS / "gpipe-export", model, checkpoint, "--for-inference", "-o", tuned)

    network = make_network()
    train_in_pytorch(network, training, options.epochs)
    logits = {
        "gpipe": np.load(answers)["logits"],
        "ONNX Runtime": onnxruntime.InferenceSession(tuned).run(None, {"image": test["image"]})[0],
        "PyTorch": network.eval()(torch.tensor(test["image"])).detach().numpy(),
    }
    accuracies = {name: float(np.mean(x.argmax(1) == test["labels"])) for name, x in logits.items()}
    print()
    for name, accuracy in accuracies.items():
        print(f"Accuracy on {TEST_IMAGES} unseen images, {name}: {accuracy:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
