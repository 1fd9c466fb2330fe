"""Train DCAP or HCTransformers, and score the result on classes that it never saw.

    python train.py                                         both methods on the demo set
    python train.py dcap --data cifar-fs --preset small     `train.py dcap --help` lists its settings
    torchrun --nproc-per-node 8 train.py hct --data PATH    the same command again resumes

A run is a few phases in a row, and one loop trains them all. A phase is a module, in `dcap.py` or
`hct.py`, that returns its loss and does its own update. Section 5 of `dcap.py` has the rest.

    >>> import train
    >>> run = train.plan(["dcap", "--phase", "finetune", "--lr", "0.01", "--out", "example"])
    >>> run.phases, run.settings.backbone, run.settings.finetune_lr
    (['finetune-1shot', 'finetune-5shot'], 'conv4-64', 0.01)

Sections: 1. one step; 2. the loop; 3. validation; 4. a whole run.
"""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import evaluate
    from harness import Record, Refusal, cli, planning, processes, results, runs
else:  # installed as a package
    from . import data, evaluate
    from .harness import Record, Refusal, cli, planning, processes, results, runs

# ---- 1. One step -----------------------------------------------------------------------------------


class Stepper:
    """One optimiser step of any phase. Nothing in it makes the host wait for the device.

    In float32 and one process, `scaler` and `parallel` do nothing: it is forward, backward, update.
    """

    def __init__(
        self,
        phase: Any,
        device: torch.device,
        dtype: torch.dtype,
        accumulate: int = 1,
        seed: int = 0,
        alone: bool = False,
    ) -> None:
        self.phase, self.device, self.dtype = phase, device, dtype
        self.accumulate, self.seed = accumulate, seed
        self.optimizer = phase.make_optimizer()
        # float16 would round small gradients to 0, so the scaler enlarges the loss. Otherwise it does nothing.
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.parallel = None
        if processes.ranks()[1] > 1 and not alone:
            self.parallel = nn.parallel.DistributedDataParallel(phase)

    def __call__(self, batch: data.Batch, views: Sequence[data.View], step: int) -> dict[str, Tensor]:
        """Train on `batch`, whose images were cropped as `views` say. Returns the loss and its terms."""
        # Drop path's random numbers, like the data's, are a function of the step. So a run resumes exactly.
        rank, _ = processes.ranks()
        torch.manual_seed(np.random.SeedSequence((self.seed, step, rank)).generate_state(1)[0])

        log = self.backward(batch, views, step)

        # The phase sets its rates and may clip the gradients, and then it calls for the step.
        self.scaler.unscale_(self.optimizer)
        self.phase.update(self.optimizer, step, lambda: self.scaler.step(self.optimizer))
        self.scaler.update()
        self.optimizer.zero_grad()
        return log

    def backward(self, batch: data.Batch, views: Sequence[data.View], step: int) -> dict[str, Tensor]:
        """Compute the loss and its gradients. To save memory, the batch may pass in several parts."""
        images = data.finish(batch, views, self.device)  # a tensor for each size of view
        labels = batch.labels.to(self.device, non_blocking=True)
        parts = min(self.accumulate, len(labels))
        forward = self.parallel or self.phase  # either way, the phase's `forward` gives the loss
        log: dict[str, Tensor] = {}
        for i in range(parts):
            part_images = [each.tensor_split(parts)[i] for each in images]
            part_labels = labels.tensor_split(parts)[i]
            share = len(part_labels) / len(labels)

            # Several processes average their gradients only once, with the last part.
            with self.parallel.no_sync() if self.parallel and i < parts - 1 else contextlib.nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    loss, terms = forward(part_images, part_labels, step)
                self.scaler.scale(share * loss).backward()

            for name, term in {"loss": loss.detach(), **terms}.items():
                log[name] = log.get(name, 0) + share * term
        return log

    def state_dict(self) -> Record:
        """All that resuming needs. Schedules and the data's order follow from the step."""
        return {name: getattr(self, name).state_dict() for name in ("phase", "optimizer", "scaler")}

    def load_state_dict(self, state: Record) -> None:
        """Restore `state_dict`."""
        for name, its_state in state.items():
            if its_state:  # a scaler that was off has none
                getattr(self, name).load_state_dict(its_state)


# ---- 2. The loop -----------------------------------------------------------------------------------


def train_phase(run: runs.Run, name: str) -> None:
    """Train the phase `name` from wherever its last checkpoint left it."""
    machine = run.machine
    processes.on_rank_zero(runs.restore_best, run.folder, name)
    candidates, last = planning.starting_point(run, name)  # what it may be built on, and how far it has come
    weights = candidates[0] if len(candidates) == 1 else _best_start(run, name, candidates)
    phase = _make_phase(run, name, weights)
    first, limit = last["step"], min(phase.steps, machine.max_steps or phase.steps)
    if first >= limit:
        data.say(f"{name} is already at step {first} of {phase.steps}")
        return

    if machine.compile:
        phase.compile()
    stepper = Stepper(phase, run.device, run.dtype, machine.accumulate, run.tasks.seed)
    stepper.load_state_dict(last.pop("training"))
    batches, held = planning.make_batches(run, name)
    recorder = runs.Recorder(run, stepper, last, batches.indices(0).size)

    with (
        processes.catching_signals() as caught_signal,
        processes.loading(batches, range(first, limit), run.workers, run.device) as loader,
    ):
        data.say(f"{name}: steps {first} to {limit} of {phase.steps}, on {processes.hardware(run.device)}, {run.dtype}")
        # Training can ruin good weights, so they too compete to be the best. Frozen ones do anyway, as a stage.
        if weights and first == 0 and not getattr(phase, "frozen", 0):
            recorder.save(0, validate(run, name, phase, held), scheduled=True)

        for step, batch in enumerate(loader, first):
            recorder.terms.append(stepper(batch, batches.views, step))

            # The rest is bookkeeping. Each epoch ends with a validation, which decides the best checkpoint.
            done = step + 1
            ends_epoch = done % phase.epoch_steps == 0 or done == phase.steps
            validating = ends_epoch or done == limit
            saving = caught_signal() != 0 or validating or done % machine.save_every == 0
            if saving or done % machine.log_every == 0:
                recorder.flush(done, limit, saving)
            if saving:
                recorder.save(done, validate(run, name, phase, held) if validating else {}, ends_epoch)
                number = caught_signal()  # it may have come during the validation
                if number:
                    data.say(f"stopped and saved at step {done} of {name}; the same command resumes")
                    sys.exit(128 + number)


def _best_start(run: runs.Run, name: str, candidates: list[Record]) -> Record:
    """The weights whose first stage does best on the validation classes."""
    _, held = planning.make_batches(run, name)
    return max(candidates, key=lambda each: validate(run, name, _make_phase(run, name, each), held)["validation"][0])


def _make_phase(run: runs.Run, name: str, weights: Record) -> Any:
    torch.manual_seed(run.tasks.seed)  # of the first weights
    train = run.splits["train"]
    return run.method.make_phase(name, run.settings, len(train.classes), len(train), weights).to(run.device)


# ---- 3. Validation ---------------------------------------------------------------------------------


def validate(run: runs.Run, name: str, phase: Any, held: data.Split) -> Record:
    """Each stage's accuracy on the same 1,000 tasks of validation classes; and the phase's own scores on `held`.

    A falling loss shows that the training classes are learnt. Only other classes show whether that carries over.
    """
    if processes.ranks()[1] > 1:
        for buffer in phase.buffers():  # batch norm's running statistics: rank 0's are the ones saved
            dist.broadcast(buffer, 0)
    model = phase.eval().export()["model"]
    tasks, val = run.tasks, run.splits["val"]
    shots = run.method.feed(name, run.settings).get("serves", tasks.shot)

    if tasks.val_images:
        val = val.subset(val.places() < tasks.val_images)
    scores: Record = {"validation": []}
    for features in evaluate.embed(model, val, run.workers).unbind(1):  # stage by stage
        by_shot = [evaluate.task_accuracies(features, val.labels, tasks.way, n, tasks.queries, 1000) for n in shots]
        mean, _ = evaluate.mean_and_interval(torch.cat(by_shot))
        scores["validation"].append(mean)

    if len(held):
        scores |= phase.measure(evaluate.embed(model, held, run.workers, function=phase.classify), held.labels)
    phase.train()
    return scores


# ---- 4. A whole run --------------------------------------------------------------------------------


def plan(argv: Sequence[Any]) -> runs.Run:
    """What `train(argv)` would do: its settings, its data, its phases and its folder. Nothing is written."""
    method, *flags = map(str, argv)
    if method not in runs.METHODS:
        raise Refusal(f"the method comes first: {' or '.join(runs.METHODS)}")
    return planning.settle(cli.train_parser(__doc__, method).parse_args(flags))


def train(argv: Sequence[Any]) -> list[Record]:
    """Train one method as `argv` asks: its name, then flags. Returns the rows of the table that it prints."""
    run = plan(argv)
    with contextlib.ExitStack() as stack:
        processes.on_rank_zero(lambda: stack.enter_context(runs.lock(run.folder)))
        data.say(f"the run is in {run.folder}")

        # A later phase that does not fit in memory should fail now, and not after days of the first.
        for name in run.phases:
            if not runs.phase_file(run.folder, name):
                _try_step(run, name)

        for name in run.phases:
            train_phase(run, name)
        return report(run)


def _try_step(run: runs.Run, name: str) -> None:
    """Take as much memory as a step of the phase `name` will, with weights that are then thrown away."""
    phase = _make_phase(run, name, {})
    batches, _ = planning.make_batches(run, name)
    # Stand-ins for the optimiser's two moments, and for the gradients on their way to other processes.
    _ballast = [weight.repeat_interleave(3) for weight in phase.parameters() if weight.requires_grad]
    Stepper(phase, run.device, run.dtype, run.machine.accumulate, alone=True).backward(batches[0], batches.views, 0)


def report(run: runs.Run) -> list[Record]:
    """Score the run by its paper's protocol, at every stage."""
    checkpoint, name = runs.open_run(run.folder), run.machine.report
    if checkpoint["source"] != run.record["source"]:
        print("Note: the code has changed since this run was trained; to train with the change, give a new --out")
    if name == "none":
        for note in results.provenance(checkpoint, 1, False)["notes"]:
            data.say(f"note: {note}")
        return []

    split = run.splits[name]
    if split.side:  # large photos were shrunk for training's crops, so read them again
        split = replace(split, pixels=None)
    given = dict(data=run.record["run"]["data"], split=name, stage=range(1, runs.last_stage(checkpoint) + 1))
    rows, _, _ = evaluate.benchmark(
        run.folder, split, planning.protocol_for(checkpoint, given), run.device, run.workers
    )
    path, content = run.folder / "results.json", json.dumps(rows, indent=1).encode()
    if processes.ranks()[0] == 0 and not (path.exists() and path.read_bytes() == content):
        runs.write(path, content)
    results.print_accuracies(rows)
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    """Run `train.py`: one method or, if none is named, each in turn."""
    argv = sys.argv[1:] if argv is None else argv
    with cli.command():
        if argv and argv[0] in runs.METHODS:
            train(argv)
            return
        args = cli.train_parser(__doc__, None).parse_args(argv)
        for name in runs.METHODS:
            own_folder = ["--out", args.out / name] if args.out else []
            train([name, *argv, *own_folder])


if __name__ == "__main__":
    main()
