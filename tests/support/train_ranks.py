"""One process of a training run, with the environment that `accelerate launch` gives. Each run is stopped once."""

import contextlib
import json
import signal
import sys
from pathlib import Path

from splitreel.training.options import TrainOptions
from splitreel.training.train import Interrupted, train
from splitreel.training.trainer import Trainer

step = Trainer.step


def stopping(self, number, samples):
    # This step ends with a validation, which must leave the weights sharded for the save.
    if number == 1 and self._accelerator.process_index == 1:
        signal.raise_signal(signal.SIGINT)
    return step(self, number, samples)


Trainer.step = stopping
for model, data, out, options in json.loads(sys.argv[1]):
    with contextlib.suppress(Interrupted):
        train(model, Path(data), Path(out), TrainOptions(**options))
        sys.exit("the run was not stopped")
    train(model, Path(data), Path(out), TrainOptions(**options))
