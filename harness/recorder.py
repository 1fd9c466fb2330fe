"""What a phase writes as it trains: its log, its progress line and its checkpoints."""

import json
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from . import Refusal, checkpoints, files, methods, processes, runs, say
from .checkpoints import Checkpoint, HistoryEntry
from .methods import Phase
from .phases import Start
from .runs import Run


class Scores(TypedDict):
    """The outcome of one validation. A phase that holds images back adds its own scores."""

    validation: list[float]  # each stage's accuracy on the validation classes, in percent


class Recorder:
    """Records the phase `name` from `start` onwards. `training_state` returns all that resuming needs."""

    def __init__(
        self,
        run: Run,
        name: str,
        phase: Phase,
        start: Start,
        images_per_step: int,
        training_state: Callable[[], dict[str, Any]],
    ) -> None:
        self.run, self.name, self.phase = run, name, phase
        self.images_per_step = images_per_step  # over all processes
        self.training_state = training_state
        self.new_classifier = start.new_classifier
        self.history = _extended_history(run, name, phase, start)
        self.best = start.best
        self.pending: list[dict[str, Tensor]] = []  # each step's losses since the last line, still on the device
        self.last_line_time = time.monotonic()
        self.start_time = self.last_line_time - start.seconds
        processes.on_rank_zero(_set_later_phases_aside, run, name)
        processes.on_rank_zero(self._rewind, start.step)

    # ---- The log

    def log_losses(self, step: int, last_step: int) -> None:
        """Log the mean of the `pending` losses, and stop the run if it is not finite."""
        names = list(self.pending[0])
        our_means = [torch.stack([terms[name] for terms in self.pending]).mean().item() for name in names]
        means = dict(zip(names, np.mean(processes.gather(our_means), axis=0).tolist(), strict=True))
        seconds_per_step = (time.monotonic() - self.last_line_time) / len(self.pending)
        self.pending.clear()
        if not np.isfinite(means["loss"]):
            raise self._diverged(step, "its loss is not finite")

        speed = self.images_per_step / seconds_per_step
        time_left = timedelta(seconds=round(seconds_per_step * (last_step - step)))
        self._log(step, dict(means, images_per_second=speed, seconds=time.monotonic() - self.start_time))
        self._say(step, f"loss {means['loss']:.3f}, {speed:,.0f} images/s, {time_left} left")

    def check_model(self, step: int) -> None:
        """Stop the run if the model has diverged. The loss cannot show that yet, since it came before the update."""
        symptom = checkpoints.how_it_diverged(self.phase.eval().export()["model"])
        self.phase.train()
        for any_symptom in filter(None, processes.gather(symptom)):
            raise self._diverged(step, any_symptom)

    def _diverged(self, step: int, symptom: str) -> Refusal:
        return Refusal(
            f"{self.name} has diverged by step {step}: {symptom}. The last good checkpoint, if any, is kept. "
            "Try a lower learning rate in a new --out, or --precision float32"
        )

    def _log(self, step: int, values: Mapping[str, object]) -> None:
        entry = dict(phase=self.name, step=step, epoch=round(step / self.phase.epoch_steps, 4), **values)

        def append() -> None:
            with runs.log_file(self.run.folder).open("a") as file:
                print(json.dumps(entry), file=file)

        processes.on_rank_zero(append)
        self.last_line_time = time.monotonic()

    def _say(self, step: int, message: str) -> None:
        say(f"{self.name} {step}/{self.phase.steps}: {message}")

    def _rewind(self, step: int) -> None:
        """Remove the log's lines about the steps that will be trained again, and the run's final results."""

        def will_be_repeated(line: bytes) -> bool:
            entry = runs.parse_log_line(line)
            if entry is None or entry["phase"] != self.name:
                return False
            starts_again = step == 0
            return starts_again or entry["step"] > step

        log = runs.log_file(self.run.folder)
        log.touch()
        kept = [line + b"\n" for line in log.read_bytes().splitlines() if not will_be_repeated(line)]
        files.write(log, b"".join(kept))
        (self.run.folder / "results.json").unlink(missing_ok=True)

    # ---- Checkpoints

    def save(
        self, step: int, scores: Scores | None = None, may_be_best: bool = False, parent: Phase | None = None
    ) -> None:
        """Write the best checkpoint, if these `scores` win, and then the last one. A tie goes to the later model.

        After a kill between the two writes, the run resumes from its earlier last checkpoint, and repeats both.
        At step 0, the scores may be those of the `parent` phase's model, which is then saved in the place of ours.
        """
        is_best = False
        if scores:
            self._log(step, scores)
            self._say(step, ", ".join(f"{name} {np.round(np.array(score), 2)}" for name, score in scores.items()))
            mean_score = float(np.mean(scores["validation"]))
            is_best = may_be_best and mean_score >= self.best
            self.best = mean_score if is_best else self.best

        checkpoint = self._checkpoint(parent or self.phase, step, scores)
        if parent:
            checkpoint["model_phase"] = self.run.method.first
        if is_best:
            processes.on_rank_zero(files.write, runs.best_file(self.run.folder, self.name), checkpoint)
        checkpoint["training"] = self.training_state()
        processes.on_rank_zero(files.write, runs.last_file(self.run.folder, self.name), checkpoint)

    def _checkpoint(self, phase: Phase, step: int, scores: Scores | None) -> Checkpoint:
        models = phase.eval().export()
        content: dict[str, Any] = {
            **self.run.record,
            **{kind: model.state_dict() for kind, model in models.items()},  # "model", and perhaps "teacher"
            "phase": self.name,
            "probe": checkpoints.probe(models["model"]),
            "step": step,
            "steps": self.phase.steps,
            "validation": None,
            "best": self.best,
            "seconds": time.monotonic() - self.start_time,
            "hardware": processes.hardware(self.run.device),
            "history": self.history,
            "new_classifier": self.new_classifier,
            **(scores or {}),
        }
        phase.train()
        return cast(Checkpoint, content)


def _set_later_phases_aside(run: Run, name: str) -> None:
    """The phase `name` is about to train further. Rename the checkpoints that were built on it, so they start again."""
    for later in run.plan:
        if name in methods.ancestors(run.plan, later):
            for path in run.folder.glob(f"{later}-*.pt"):
                old = path.rename(path.with_suffix(f".{time.time_ns()}.old"))
                say(f"note: {name} trains further, so {later} is out of date, and is kept as {old}")


def _extended_history(run: Run, name: str, phase: Phase, start: Start) -> dict[str, list[HistoryEntry]]:
    """The history, with a new entry if the phase `name` now goes on in another way than before."""
    entry = HistoryEntry(
        batch_size=run.plan[name].batch_size,
        lr=phase.lr,
        processes=processes.ranks()[1],
        accumulate=run.machine.accumulate,
        precision=str(run.dtype).removeprefix("torch."),
        source=checkpoints.source_hash(),
        step=start.step,
    )
    entries = start.history.get(name, []) if start.step else []
    is_unchanged = bool(entries) and {**entries[-1], "step": start.step} == entry
    return {**start.history, name: entries if is_unchanged else [*entries, entry]}
