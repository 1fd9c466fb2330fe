"""Train DCAP or HCTransformers, and score the result on classes that it never saw.

    python train.py                                         both methods on the demo set
    python train.py dcap --data cifar-fs --preset small     one method; `train.py dcap --help` lists its flags
    torchrun --nproc-per-node 8 train.py hct --data PATH    on eight GPUs; to resume, repeat the command

A run is a few phases in a row, and one loop trains them all. A phase is a module, in `dcap.py` or
`hct.py`, that returns its loss and does its own update. `harness/methods.py` lists all
that the loop asks of it.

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
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import evaluate
    from harness import (
        Refusal,
        benchmarks,
        checkpoints,
        cli,
        files,
        methods,
        phases,
        planning,
        processes,
        recorder,
        results,
        runs,
        say,
    )
else:  # installed as a package
    from . import data, evaluate
    from .harness import (
        Refusal,
        benchmarks,
        checkpoints,
        cli,
        files,
        methods,
        phases,
        planning,
        processes,
        recorder,
        results,
        runs,
        say,
    )

# ---- 1. One step -----------------------------------------------------------------------------------


class Stepper:
    """Takes optimiser steps for any phase. Nothing in it makes the CPU wait for the GPU.

    In float32 and one process, `scaler` and `parallel` do nothing, and a step is forward, backward, update.
    """

    def __init__(
        self,
        phase: methods.Phase,
        device: torch.device,
        dtype: torch.dtype,
        accumulate: int = 1,
        seed: int = 0,
        alone: bool = False,  # whether to ignore the other processes of torchrun
    ) -> None:
        self.phase, self.device, self.dtype = phase, device, dtype
        self.accumulate, self.seed = accumulate, seed
        self.optimizer = phase.make_optimizer()
        # float16 would round small gradients to 0, so the scaler multiplies the loss by a large number.
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.parallel = None
        _, process_count = processes.ranks()
        if process_count > 1 and not alone:
            self.parallel = nn.parallel.DistributedDataParallel(phase)

    def __call__(self, batch: data.Batch, views: Sequence[data.View], step: int) -> dict[str, Tensor]:
        """Train on `batch`, whose images were cropped as `views` say. Returns the loss and its terms."""
        # Drop path's random numbers, like the data's, are a function of the step. So a run resumes exactly.
        rank, _ = processes.ranks()
        torch.manual_seed(np.random.SeedSequence((self.seed, step, rank)).generate_state(1)[0])

        log = self.backward(batch, views, step)

        # The phase sets its learning rates and may clip the gradients. Then it calls for the optimiser's step.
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
        for part in range(parts):
            part_images = [tensor.tensor_split(parts)[part] for tensor in images]
            part_labels = labels.tensor_split(parts)[part]
            fraction = len(part_labels) / len(labels)

            # Several processes average their gradients only once, after the last part.
            is_last = part == parts - 1
            with self.parallel.no_sync() if self.parallel and not is_last else contextlib.nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    loss, terms = forward(part_images, part_labels, step)
                self.scaler.scale(fraction * loss).backward()

            for name, term in {"loss": loss.detach(), **terms}.items():
                log[name] = log.get(name, 0) + fraction * term
        return log

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs. The schedules and the order of the data follow from the step."""
        return {
            "phase": self.phase.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.phase.load_state_dict(state["phase"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # it is empty unless the run was in float16
            self.scaler.load_state_dict(state["scaler"])


# ---- 2. The loop -----------------------------------------------------------------------------------


def train_phase(run: runs.Run, name: str) -> None:
    """Train the phase `name`, from its start or from its last checkpoint."""
    processes.on_rank_zero(recorder.finish_first_save, run.folder, name)
    start = phases.find_start(run, name)
    batches, held_out = phases.make_batches(run, name)
    weights = _best_candidate(run, name, start.candidates, held_out)
    phase = _make_phase(run, name, weights)
    last_step = min(phase.steps, run.machine.max_steps or phase.steps)
    if start.step >= last_step:
        say(f"{name} is already at step {start.step} of {phase.steps}")
        return

    if run.machine.compile:
        phase.compile()
    stepper = Stepper(phase, run.device, run.dtype, run.machine.accumulate, run.run_settings.seed)
    if start.training:
        stepper.load_state_dict(start.training)
        start.training.clear()  # free the memory
    record = recorder.Recorder(run, name, phase, start, batches.indices(0).size, stepper.state_dict)

    with (
        processes.catching_signals() as caught_signal,
        processes.loading(batches, range(start.step, last_step), run.workers, run.device) as loader,
    ):
        hardware = processes.hardware(run.device)
        say(f"{name}: steps {start.step} to {last_step} of {phase.steps}, on {hardware}, {run.dtype}")
        if start.step == 0:
            _validate_start(run, name, phase, weights, held_out, record)

        for step, batch in enumerate(loader, start.step):
            record.pending.append(stepper(batch, batches.views, step))

            # The rest is bookkeeping. Each epoch ends with a validation, which decides the best checkpoint.
            done = step + 1
            should_validate = done % phase.epoch_steps == 0 or done == last_step
            should_save = any([should_validate, done % run.machine.save_every == 0, caught_signal()])
            if should_save or done % run.machine.log_every == 0:
                record.log_losses(done, last_step)
            if should_save:
                record.check_model(done)
                record.save(done, validate(run, name, phase, held_out) if should_validate else None)
                _exit_on_signal(caught_signal(), name, done)  # ask again: it may have come during the validation


def _make_phase(run: runs.Run, name: str, weights: methods.Weights) -> methods.Phase:
    torch.manual_seed(run.run_settings.seed)  # for the initial weights
    train = run.splits["train"]
    return run.method.make_phase(name, run.settings, len(train.classes), len(train), weights).to(run.device)


def _exit_on_signal(number: int, name: str, step: int) -> None:
    if number:
        say(f"stopped and saved at step {step} of {name}; the same command resumes")
        sys.exit(128 + number)


# ---- 3. Validation ---------------------------------------------------------------------------------


def validate(run: runs.Run, name: str, phase: methods.Phase, held_out: data.Split) -> recorder.Scores:
    """Each stage's accuracy on the same 1,000 tasks of validation classes; and the phase's scores on `held_out`.

    A falling loss shows that the training classes are learnt. Only other classes show whether that carries over.
    """
    _, process_count = processes.ranks()
    if process_count > 1:
        for buffer in phase.buffers():  # each process has its own batch norm statistics, and rank 0's are saved
            dist.broadcast(buffer, 0)
    model = phase.eval().export()["model"]
    tasks, val = run.run_settings, run.splits["val"]
    if tasks.val_images:
        val = val.subset(val.places() < tasks.val_images)
    shots = methods.feed_of(run.method, name, run.settings).serves or tasks.shot
    # On a GPU, validating in float32 could cost more than the epoch that was trained in half precision.
    dtype = run.dtype if run.device.type == "cuda" else torch.float32

    scores = recorder.Scores(validation=[])
    for features in evaluate.embed(model, val, run.workers, dtype=dtype).unbind(1):  # stage by stage
        by_shot = [evaluate.task_accuracies(features, val.labels, tasks.way, n, tasks.queries, 1000) for n in shots]
        mean, _ = evaluate.mean_and_interval(torch.cat(by_shot))
        scores["validation"].append(mean)

    if len(held_out):
        scorer = cast(methods.PhaseWithHeldOut, phase)
        predictions = evaluate.embed(model, held_out, run.workers, function=scorer.classify, dtype=dtype)
        scores = cast(recorder.Scores, {**scores, **scorer.measure(predictions, held_out.labels)})
    phase.train()
    return scores


def _best_candidate(
    run: runs.Run, name: str, candidates: list[methods.Weights], held_out: data.Split
) -> methods.Weights:
    """The starting weights that do best on the validation classes, such as stage 1's teacher or its student."""
    if len(candidates) == 1:
        return candidates[0]

    def accuracy_of_each_stage(weights: methods.Weights) -> list[float]:
        return validate(run, name, _make_phase(run, name, weights), held_out)["validation"]

    return max(candidates, key=accuracy_of_each_stage)  # the first stage decides or, if they share that, the next


def _validate_start(
    run: runs.Run,
    name: str,
    phase: methods.Phase,
    weights: methods.Weights,
    held_out: data.Split,
    record: recorder.Recorder,
) -> None:
    """Training can ruin good weights. So the `weights` that a phase starts from compete to be its best checkpoint."""
    trained = {key for key, weight in phase.export()["model"].named_parameters() if weight.requires_grad}
    if trained.isdisjoint(weights):
        # There are none, or they are frozen. A frozen transformer is validated anyway, as a stage of its cascade.
        return

    # The phase may compute other features from those weights than its parent did, for example by another
    # pooling. So the parent's model competes too, unless it is a stage of this one.
    method, settings = run.method, run.settings
    parent_name = method.parent(name, settings)
    if parent_name and method.stage_count(name, settings) == 1:
        parent = _make_phase(run, parent_name, weights)
        record.save(0, validate(run, name, parent, held_out), parent)
    record.save(0, validate(run, name, phase, held_out))


# ---- 4. A whole run --------------------------------------------------------------------------------


def plan(argv: Sequence[Any]) -> runs.Run:
    """What `train(argv)` would do: its settings, its data, its phases and its folder. Nothing is written."""
    method, *flags = map(str, argv)
    if method not in methods.METHODS:
        raise Refusal(f"the method comes first: {' or '.join(methods.METHODS)}")
    return planning.settle(cli.train_parser(__doc__, method).parse_args(flags))


def train(argv: Sequence[Any]) -> list[results.Result]:
    """Train one method as `argv` asks: its name, then flags. Returns the rows of the table that it prints."""
    run = plan(argv)
    with contextlib.ExitStack() as stack:
        processes.on_rank_zero(lambda: stack.enter_context(runs.lock(run.folder)))
        say(f"the run is in {run.folder}")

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
    batches, _ = phases.make_batches(run, name)
    # A real step also holds three more copies of the weights: Adam's two moments, and DDP's buffers.
    _stand_ins = [weight.repeat_interleave(3) for weight in phase.parameters() if weight.requires_grad]
    stepper = Stepper(phase, run.device, run.dtype, run.machine.accumulate, alone=True)
    stepper.backward(batches[0], batches.views, step=0)


def report(run: runs.Run) -> list[results.Result]:
    """Score the run by its paper's protocol, at every stage of its model, and print the table."""
    checkpoint = runs.open_run(run.folder)
    if checkpoint["source"] != run.record["source"]:
        print("Note: the code has changed since this run was trained; to train with the change, give a new --out")
    split_name = run.machine.report
    if split_name == "none":
        info = results.model_info(checkpoint, run.folder)
        if info["outside_data"]:
            say(f"note: these weights saw outside data: {info['outside_data']}")
        for note in info["notes"]:
            say(f"note: {note}")
        return []

    every_stage = range(1, checkpoints.last_stage(checkpoint) + 1)
    protocol = benchmarks.protocol_for(
        checkpoint, dict(data=run.record["run"]["data"], split=split_name, stage=every_stage)
    )
    rows = evaluate.benchmark(run.folder, run.splits[split_name], protocol, run.device, run.workers).rows

    path = run.folder / "results.json"
    content = json.dumps(rows, indent=1).encode()
    rank, _ = processes.ranks()
    if rank == 0 and not (path.exists() and path.read_bytes() == content):  # leave a finished run untouched
        files.write(path, content)
    results.print_accuracies(rows)
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    """Run `train.py`: one method or, if none is named, each in turn."""
    argv = sys.argv[1:] if argv is None else argv
    with cli.command():
        if argv and argv[0] in methods.METHODS:
            train(argv)
            return
        args = cli.train_parser(__doc__, None).parse_args(argv)
        for name in methods.METHODS:
            own_folder = ["--out", args.out / name] if args.out else []
            train([name, *argv, *own_folder])


if __name__ == "__main__":
    main()
