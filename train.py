"""Train DCAP or HCTransformers, and score the result on classes that it never saw.

    python train.py                                         both methods on the demo set
    python train.py dcap --data cifar-fs --preset small     one method; `train.py dcap --help` lists its flags
    torchrun --nproc-per-node 8 train.py hct --data PATH    on eight GPUs; to resume, repeat the command

A run is a few phases in a row, and one loop trains them all. A phase is a module, in `dcap.py` or
`hct.py`, that returns its loss and does its own update. `harness/methods.py` lists each
method's phases.

    >>> import train
    >>> run = train.plan(["dcap", "--phase", "finetune", "--lr", "0.01", "--out", "example"])
    >>> run.phases, run.settings.backbone, run.settings.finetune_lr
    (['finetune-1shot', 'finetune-5shot'], 'conv4-64', 0.01)

Sections: 1. one step; 2. the loop; 3. validation; 4. a whole run.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import evaluate
    import harness
else:  # installed as a package
    from . import data, evaluate, harness

Run: TypeAlias = harness.runs.Run
Phase: TypeAlias = harness.methods.Phase  # a module of `dcap.py` or `hct.py`
Weights: TypeAlias = harness.methods.Weights

# ---- 1. One step -----------------------------------------------------------------------------------


class Stepper:
    """Takes optimiser steps for any phase. Nothing in it makes the CPU wait for the GPU.

    In float32 and one process, `scaler` and `parallel` do nothing, and a step is forward, backward, update.
    """

    def __init__(
        self,
        phase: Phase,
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
        _, process_count = harness.processes.ranks()
        if process_count > 1 and not alone:
            self.parallel = nn.parallel.DistributedDataParallel(phase)

    def __call__(self, batch: data.Batch, views: Sequence[data.View], step: int) -> dict[str, Tensor]:
        """Train on `batch`, whose images were cropped as `views` say. Returns the loss and its terms."""
        # Drop path's random numbers, like the data's, are a function of the step. So a run resumes exactly.
        rank, _ = harness.processes.ranks()
        torch.manual_seed(np.random.SeedSequence((self.seed, step, rank)).generate_state(1)[0])

        log = self.backward(batch, views, step)

        # The phase sets its learning rates and may clip the gradients. Then it calls for the optimiser's step.
        # Autocast has no effect on the papers' SGD and AdamW. It speeds up Muon, which our own recipes use.
        self.scaler.unscale_(self.optimizer)
        take_step = functools.partial(self.scaler.step, self.optimizer)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            self.phase.update(self.optimizer, step, take_step)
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


def train_phase(run: Run, name: str) -> None:
    """Train the phase `name`, from its start or from its last checkpoint."""
    start = harness.phases.find_start(run, name)
    batches, held_out = harness.phases.make_batches(run, name)
    weights = _best_candidate(run, name, start.candidates, held_out)
    phase = _make_phase(run, name, weights)
    last_step = min(phase.steps, run.machine.max_steps or phase.steps)
    if start.step >= last_step:
        harness.say(f"{name} is already at step {start.step} of {phase.steps}")
        return

    if run.machine.compile:
        phase.compile()
    stepper = Stepper(phase, run.device, run.dtype, run.machine.accumulate, run.run_settings.seed)
    if start.training:
        stepper.load_state_dict(start.training)
        start.training.clear()  # free the memory
    record = harness.recorder.Recorder(run, name, phase, start, batches.indices(0).size, stepper.state_dict)

    with (
        harness.processes.catching_signals() as caught_signal,
        harness.processes.loading(batches, range(start.step, last_step), run.workers, run.device) as loader,
    ):
        hardware = harness.processes.hardware(run.device)
        harness.say(f"{name}: steps {start.step} to {last_step} of {phase.steps}, on {hardware}, {run.dtype}")
        if start.step == 0:
            record.save(0)  # from here on, the phase can be resumed
            _validate_start(run, name, phase, weights, held_out, record)

        for step, batch in enumerate(loader, start.step):
            record.pending.append(stepper(batch, batches.views, step))

            # The rest is bookkeeping.
            done = step + 1
            ends_epoch = done % phase.epoch_steps == 0 or done == phase.steps
            should_validate = ends_epoch or done == last_step
            should_save = any([should_validate, done % run.machine.save_every == 0, caught_signal()])
            if should_save or done % run.machine.log_every == 0:
                record.log_losses(done, last_step)
            if should_save:
                record.check_model(done)
                scores = validate(run, name, phase, held_out) if should_validate else None
                # Only an epoch's end can be the best checkpoint. So a pause never changes the finished model.
                record.save(done, scores, may_be_best=ends_epoch)
                _exit_on_signal(caught_signal(), name, done)  # ask again: it may have come during the validation


def _make_phase(run: Run, name: str, weights: Weights) -> Phase:
    torch.manual_seed(run.run_settings.seed)  # for the initial weights
    train = run.splits["train"]
    phase = run.method.make_phase(name, run.settings, len(train.classes), len(train), weights)
    return phase.to(run.device)


def _exit_on_signal(number: int, name: str, step: int) -> None:
    if number:
        harness.say(f"stopped and saved at step {step} of {name}; the same command resumes")
        sys.exit(128 + number)


# ---- 3. Validation ---------------------------------------------------------------------------------


def validate(run: Run, name: str, phase: Phase, held_out: data.Split) -> harness.recorder.Scores:
    """Each stage's accuracy on the same 1,000 tasks of validation classes; and the phase's scores on `held_out`.

    A falling loss shows that the training classes are learnt. Only other classes show whether that carries over.
    """
    _, process_count = harness.processes.ranks()
    if process_count > 1:
        for buffer in phase.buffers():  # each process has its own batch norm statistics, and rank 0's are saved
            dist.broadcast(buffer, 0)
    model = phase.eval().export()["model"]
    tasks, val = run.run_settings, run.splits["val"]
    if tasks.val_images:
        val = val.subset(val.places() < tasks.val_images)
    shots = run.plan[name].shots
    dtype = run.dtype  # in float32, validating could cost more than the epoch that was trained in half precision

    scores = harness.recorder.Scores(validation=[])
    every_stage = functools.partial(harness.methods.stage_features, model)
    for features in evaluate.embed(model, val, run.workers, function=every_stage, dtype=dtype).unbind(1):
        by_shot = [evaluate.task_accuracies(features, val.labels, tasks.way, n, tasks.queries, 1000) for n in shots]
        mean, _ = evaluate.mean_and_interval(torch.cat(by_shot))
        scores["validation"].append(mean)

    if len(held_out):
        scorer = cast(harness.dcap.Pretrain, phase)  # no other phase holds images back
        predictions = evaluate.embed(model, held_out, run.workers, function=scorer.classify, dtype=dtype)
        scores = cast(harness.recorder.Scores, {**scores, **scorer.measure(predictions, held_out.labels)})
    phase.train()
    return scores


def _best_candidate(run: Run, name: str, candidates: list[Weights], held_out: data.Split) -> Weights:
    """The starting weights that do best on the validation classes, such as stage 1's teacher or its student."""
    if len(candidates) == 1:
        return candidates[0]

    def accuracy_of_each_stage(weights: Weights) -> list[float]:
        return validate(run, name, _make_phase(run, name, weights), held_out)["validation"]

    return max(candidates, key=accuracy_of_each_stage)  # the first stage decides or, if they share that, the next


def _validate_start(
    run: Run,
    name: str,
    phase: Phase,
    weights: Weights,
    held_out: data.Split,
    record: harness.recorder.Recorder,
) -> None:
    """Training can ruin good weights. So the `weights` that a phase starts from compete to be its best checkpoint."""
    trained = {key for key, weight in phase.export()["model"].named_parameters() if weight.requires_grad}
    if trained.isdisjoint(weights):
        # There are none, or they are frozen. A frozen transformer is validated anyway, as a stage of its cascade.
        return

    # The phase may compute other features from those weights than its parent did, for example by another
    # pooling. So the parent's model competes too, unless it is a stage of this one.
    parent_name = run.plan[name].parent
    if parent_name and run.plan[name].stages == 1:
        parent = _make_phase(run, parent_name, weights)
        record.save(0, validate(run, name, parent, held_out), may_be_best=True, parent=parent)
    record.save(0, validate(run, name, phase, held_out), may_be_best=True)


# ---- 4. A whole run --------------------------------------------------------------------------------


def plan(argv: Sequence[Any]) -> Run:
    """What `train(argv)` would do: its settings, its data, its phases and its folder. Nothing is written."""
    method, *flags = map(str, argv)
    if method not in harness.methods.METHODS:
        raise data.Refusal(f"the method comes first: {' or '.join(harness.methods.METHODS)}")
    return harness.planning.settle(harness.cli.train_parser(__doc__, method).parse_args(flags))


def train(argv: Sequence[Any]) -> list[harness.results.Result]:
    """Train one method as `argv` asks: its name, then flags. Returns the rows of the table that it prints."""
    run = plan(argv)
    harness.processes.check_shared_folder(run.folder)
    harness.processes.check_workers_can_start(run.workers)
    with contextlib.ExitStack() as stack:
        harness.processes.on_rank_zero(lambda: stack.enter_context(harness.runs.lock(run.folder)))
        harness.say(f"the run is in {run.folder}")
        harness.processes.on_rank_zero(harness.runs.keep_init, run)

        # A later phase that does not fit in memory should fail now, and not after days of the first.
        for name in run.phases:
            if not harness.runs.phase_file(run.folder, name):
                _try_step(run, name)

        for name in run.phases:
            train_phase(run, name)
        return report(run)


def _try_step(run: Run, name: str) -> None:
    """Take as much memory as a step of the phase `name` will, with weights that are then thrown away."""
    phase = _make_phase(run, name, {})
    batches, _ = harness.phases.make_batches(run, name)
    # A real step also holds three more copies of the weights: Adam's two moments, and DDP's buffers.
    _stand_ins = [weight.repeat_interleave(3) for weight in phase.parameters() if weight.requires_grad]
    stepper = Stepper(phase, run.device, run.dtype, run.machine.accumulate, alone=True)
    stepper.backward(batches[0], batches.views, step=0)


def report(run: Run) -> list[harness.results.Result]:
    """Score the run by its paper's protocol, at every stage of its model, and print the table."""
    checkpoint = harness.runs.open_run(run.folder)
    if checkpoint["source"] != run.record["source"]:
        print("Note: the code has changed since this run was trained; to train with the change, give a new --out")
    split_name = run.machine.report
    if split_name == "none":
        info = harness.results.model_info(checkpoint, run.folder)
        if info["outside_data"]:
            harness.say(f"note: these weights saw outside data: {info['outside_data']}")
        for note in info["notes"]:
            harness.say(f"note: {note}")
        return []

    every_stage = range(1, harness.checkpoints.last_stage(checkpoint) + 1)
    protocol = harness.benchmarks.protocol_for(
        checkpoint, dict(data=run.record["run"]["data"], split=split_name, stage=every_stage)
    )
    rows = evaluate.benchmark(run.folder, run.splits[split_name], protocol, run.device, run.workers).rows

    path = run.folder / "results.json"
    content = json.dumps(rows, indent=1).encode()
    rank, _ = harness.processes.ranks()
    if rank == 0 and not (path.exists() and path.read_bytes() == content):  # leave a finished run untouched
        harness.files.write(path, content)
    harness.results.print_accuracies(rows)
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    """Run `train.py`: one method or, if none is named, each in turn."""
    argv = sys.argv[1:] if argv is None else argv
    with harness.cli.command():
        if argv and argv[0] in harness.methods.METHODS:
            train(argv)
            return
        args = harness.cli.train_parser(__doc__, None).parse_args(argv)
        for name in harness.methods.METHODS:
            own_folder = ["--out", args.out / name] if args.out else []
            train([name, *argv, *own_folder])


if __name__ == "__main__":
    main()
