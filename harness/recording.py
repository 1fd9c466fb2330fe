"""All that a phase leaves behind as it trains: the log, the progress line, warnings and checkpoints."""

import math
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import checkpoints, data, processes
from .methods import Phase, Record, setting_of
from .planning import Run


class Recorder:
    """The records of one phase. `stepper` is a `train.Stepper`, and `last` is where the phase stood."""

    def __init__(self, run: Run, stepper: Any, last: Record, images: int) -> None:
        self.run, self.stepper = run, stepper
        self.phase: Phase = stepper.phase
        self.images = images  # in a step, over all processes
        self.name, self.lineage, self.best = last["phase"], last["lineage"], last["best"]
        self.history = self._extend_history(last)
        self.terms: list[dict[str, Tensor]] = []  # since the last line, still on the device
        self.warned: set[str] = set()
        self.since = self.spoke = time.monotonic()
        self.began = self.since - last["seconds"]

    def _extend_history(self, last: Record) -> Record:
        """How each phase was trained, with a new entry if this one now goes on in another way."""
        settings = self.run.record["settings"]
        now = {name: settings[setting_of(self.run.method, self.name, name)] for name in ("batch_size", "lr")}
        precision = str(self.stepper.dtype).removeprefix("torch.")
        now.update(processes=processes.ranks()[1], accumulate=self.stepper.accumulate, precision=precision)
        history = last.get("history", {})
        entries = history.get(self.name, []) if last["step"] else []
        if not entries or {name: entries[-1][name] for name in now} != now:
            entries = [*entries, dict(step=last["step"], **now)]
        return {**history, self.name: entries}

    def log(self, step: int, values: Record) -> None:
        """Add a line to the log, and restart the clock of the pace."""
        entry = {"phase": self.name, "step": step, "epoch": round(step / self.phase.epoch_steps, 4), **values}
        processes.on_rank_zero(lambda: checkpoints.append_log(self.run.folder, entry))
        self.since = time.monotonic()

    def flush(self, step: int, limit: int, saving: bool) -> None:
        """Log the mean of the waiting terms. Stop if they, or a model about to be saved, have diverged."""
        mine = {name: torch.stack([terms[name] for terms in self.terms]).mean().item() for name in self.terms[0]}
        now = time.monotonic()
        problem = None if math.isfinite(mine["loss"]) else "its loss is not finite"
        if saving and not problem:
            problem = self._examine()
        everyone = processes.gather((mine, problem))
        for _, problem in everyone:
            if problem:
                raise data.Refusal(
                    f"{self.name} has diverged by step {step}: {problem}. The last good checkpoint, if any, is kept. "
                    "Try a lower learning rate in a new --out, or --precision float32"
                )
        means = {name: float(np.mean([theirs[name] for theirs, _ in everyone])) for name in mine}

        pace = (now - self.since) / len(self.terms)
        self.log(step, {**means, "images_per_second": self.images / pace, "seconds": now - self.began})
        if now - self.spoke > 5 or step == limit:
            self.spoke = now
            left = timedelta(seconds=round(pace * (limit - step)))
            self._say(step, f"loss {means['loss']:.3f}, {self.images / pace:,.0f} images/s, {left} left")
        for warning in set(self.phase.diagnose(means, step)) - self.warned:
            self.warned.add(warning)
            data.say(f"warning: {warning}")
        self.terms.clear()

    def _examine(self) -> str | None:
        """What is wrong with the phase's weights, if anything. The last step's loss came before they changed."""
        if not all(tensor.isfinite().all() for tensor in (*self.phase.parameters(), *self.phase.buffers())):
            return "its weights are not finite"
        self.phase.train(False)
        problem = checkpoints.ailment(self.phase.export()["model"])
        self.phase.train()
        return problem

    def save(self, step: int, scores: Record, scheduled: bool) -> None:
        """Log `validate`'s scores, if any, and write the last checkpoint, and the best if this is it."""
        if scores:
            self.log(step, scores)
            stages = " / ".join(f"{accuracy:.2f}" for accuracy in scores["validation"])
            others = [f"{name.replace('_', ' ')} {score:.2f}" for name, score in scores.items() if name != "validation"]
            self._say(step, ", ".join([f"validation {stages}", *others]))

        # Only scheduled validations compete, so where a run was stopped cannot change its best. A tie
        # goes to the later: easy classes may score 100% after one epoch, long before the model has learnt much.
        is_best = scheduled and np.mean(scores["validation"]) >= self.best
        if is_best:
            self.best = float(np.mean(scores["validation"]))

        checkpoint = dict(
            self.run.record,
            phase=self.name,
            step=step,
            steps=self.phase.steps,
            lineage=self.lineage,
            history=self.history,
            best=self.best,
            validation=None,
            hardware=processes.hardware(self.stepper.device),
            seconds=time.monotonic() - self.began,
        )
        checkpoint.update(scores)
        for kind, model in self.phase.export().items():
            checkpoint[kind] = model.state_dict()
        if is_best:  # first: if the process dies in between, resuming arrives here again
            self._write("best", checkpoint)
        self._write("last", dict(checkpoint, training=self.stepper.state_dict()))

    def _write(self, which: str, checkpoint: Record) -> None:
        processes.on_rank_zero(lambda: checkpoints.write(self.run.folder / f"{self.name}-{which}.pt", checkpoint))

    def _say(self, step: int, message: str) -> None:
        data.say(f"{self.name} {step}/{self.phase.steps}: {message}")
