"""Train DCAP or HCTransformers, and score the result on classes that it never saw.

    python train.py                                         both methods on the demo set
    python train.py dcap --data cifar-fs --preset small     `train.py dcap --help` lists its settings
    torchrun --nproc-per-node 8 train.py hct --data PATH    the same command again resumes

A run is a few phases in a row, and one loop trains them all. A phase is a module, in `dcap.py` or
`hct.py`, that returns its loss and does its own update. `harness/methods.py` says what else it offers.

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
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import dcap
    import evaluate
    import hct
    from harness import checkpoints, cli, flags, methods, planning, processes, recording, results, run_data
else:  # installed as a package
    from . import data, dcap, evaluate, hct
    from .harness import checkpoints, cli, flags, methods, planning, processes, recording, results, run_data

Record = methods.Record  # plain data and tensors, by name

# ---- 1. One step -----------------------------------------------------------------------------------


class Stepper:
    """One optimiser step of any phase. Nothing in it makes the host wait for the device.

    In float32 and one process, `scaler` and `parallel` do nothing: it is forward, backward, update.
    """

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
            syncing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if self.parallel and i < parts - 1:
                syncing = self.parallel.no_sync()
            with syncing:
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    loss, terms = forward(part_images, part_labels, step)
                torch.autograd.backward(self.scaler.scale(share * loss))

            for name, term in {"loss": loss.detach(), **terms}.items():
                log[name] = log.get(name, 0) + share * term
        return log

    def __init__(
        self,
        phase: methods.Phase,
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

    def state_dict(self) -> Record:
        """All that resuming needs. Schedules and the data's order follow from the step."""
        return {name: getattr(self, name).state_dict() for name in ("phase", "optimizer", "scaler")}

    def load_state_dict(self, state: Record) -> None:
        """Restore `state_dict`."""
        for name, its_state in state.items():
            if its_state:  # a scaler that was off has none
                getattr(self, name).load_state_dict(its_state)


# ---- 2. The loop -----------------------------------------------------------------------------------


def train_phase(run: planning.Run, name: str, splits: dict[str, data.Split], device: torch.device) -> None:
    """Train the phase `name` from wherever its last checkpoint left it."""
    args = run.args
    start, last = planning.starting_point(run, name)  # what it is built on, and how far it has come
    phase = _make_phase(run, name, splits["train"], start).to(device)
    first = last["step"]
    limit = min(phase.steps, args.max_steps or phase.steps)
    if first >= limit:
        data.say(f"{name} is already at step {first} of {phase.steps}")
        return

    if args.compile:
        phase.compile()
    dtype = processes.choose_precision(args.precision, device)
    stepper = Stepper(phase, device, dtype, args.accumulate, run.tasks.seed)
    stepper.load_state_dict(last.pop("training"))
    processes.on_rank_zero(lambda: checkpoints.rewind(run.folder, name, first))
    data.say(f"{name}: steps {first} to {limit} of {phase.steps}, on {processes.hardware(device)}, {dtype}")

    feed = run.method.feed(name, run.settings)  # the batches that this phase asks for
    trained, held = run_data.hold_out(splits["train"], feed)
    batches = run_data.make_batches(run, feed, trained)
    recorder = recording.Recorder(run, stepper, last, batches.indices(0).size)

    with (
        processes.catching_signals() as caught_signal,
        processes.loading(batches, range(first, limit), args.workers, device) as loader,
    ):
        for step, batch in enumerate(loader, first):
            recorder.terms.append(stepper(batch, batches.views, step))

            # The rest is bookkeeping. Each epoch ends with a validation, which decides the best checkpoint.
            done = step + 1
            ends_epoch = done % phase.epoch_steps == 0 or done == phase.steps
            validating = ends_epoch or done == limit
            saving = caught_signal() != 0 or validating or done % args.save_every == 0
            if saving or done % args.log_every == 0:
                recorder.flush(done, limit, saving)
            if saving:
                scores = validate(run, phase, feed, splits["val"], held) if validating else {}
                recorder.save(done, scores, ends_epoch)
                number = caught_signal()  # it may have come during the validation
                if number:
                    data.say(f"stopped and saved at step {done} of {name}; the same command resumes")
                    sys.exit(128 + number)


def _make_phase(run: planning.Run, name: str, split: data.Split, start: Record | None) -> methods.Phase:
    torch.manual_seed(run.tasks.seed)  # of the first weights
    weights = start["model"] if start else None
    return run.method.make_phase(name, run.settings, len(split.classes), len(split), weights)


# ---- 3. Validation ---------------------------------------------------------------------------------


def validate(run: planning.Run, phase: methods.Phase, feed: Record, val: data.Split, held: data.Split) -> Record:
    """Each stage's accuracy on the same 1,000 tasks of validation classes; and the phase's own scores.

    A falling loss shows that the training classes are learnt. Only other classes show whether that carries over.
    """
    if processes.ranks()[1] > 1:
        for buffer in phase.buffers():  # batch norm's running statistics: rank 0's are the ones saved
            dist.broadcast(buffer, 0)
    phase.train(False)
    model = phase.export()["model"]
    tasks = run.tasks

    if tasks.val_images:
        val = val.subset(val.places() < tasks.val_images)
    scores: Record = {"validation": []}
    for features in evaluate.embed(model, val, workers=run.args.workers).unbind(1):  # stage by stage
        by_shot = [
            evaluate.task_accuracies(features, val.labels, tasks.way, shot, tasks.queries, 1000)
            for shot in feed.get("serves", tasks.shot)
        ]
        mean, _ = evaluate.mean_and_interval(torch.cat(by_shot))
        scores["validation"].append(mean)

    if len(held):
        for name, values in evaluate.apply(phase.measure, model, held, workers=run.args.workers).items():
            scores[name], _ = evaluate.mean_and_interval(values)
    phase.train()
    return scores


# ---- 4. A whole run --------------------------------------------------------------------------------


def train(argv: Sequence[str]) -> list[Record]:
    """Train one method as `argv` asks: its name, then flags. Returns the rows of the table that it prints."""
    args = _parse(argv)
    device = processes.start(args.device)
    if args.workers is None:
        args.workers = processes.default_workers(device)
    run = planning.settle(args)

    with contextlib.ExitStack() as stack:
        processes.on_rank_zero(lambda: stack.enter_context(checkpoints.lock(run.folder)))

        # All that can be refused is refused now, and not after days of the first phase.
        earlier = checkpoints.latest_checkpoint(run.folder)
        if earlier:
            planning.check_same_run(run, earlier)
        splits = run_data.share_splits(run, earlier["classes"] if earlier else None)
        run_data.note_data(run, splits, earlier)
        for remark in (*run.remarks, f"the run is in {run.folder}"):
            data.say(remark)
        for name in planning.unfinished(run):
            batch = run.method.feed(name, run.settings)["batch_size"] // processes.ranks()[1]
            processes.check_memory(name, partial(_try_step, run, name, splits["train"], device), args.accumulate, batch)

        for name in run.phases:
            train_phase(run, name, splits, device)
        return [] if args.report == "none" else report(run, device)


def _try_step(run: planning.Run, name: str, split: data.Split, device: torch.device, accumulate: int) -> None:
    """Take as much memory as a step of the phase `name` will, with weights that are then thrown away."""
    phase = _make_phase(run, name, split, None).to(device)
    feed = run.method.feed(name, run.settings)
    batches = run_data.make_batches(run, feed, run_data.hold_out(split, feed)[0])
    stepper = Stepper(phase, device, processes.choose_precision(run.args.precision, device), accumulate, alone=True)
    # Stand-ins for the optimiser's two moments, and for the gradients on their way to other processes.
    ballast = [torch.empty_like(weight) for weight in phase.parameters() if weight.requires_grad for _ in range(3)]
    stepper.backward(batches[0], batches.views, 0)
    del ballast


def report(run: planning.Run, device: torch.device) -> list[Record]:
    """Score the run by its paper's protocol, at every stage. A finished run prints what it found before."""
    path, split = run.folder / "results.json", run.args.report
    rows: list[Record] = processes.gather(results.read_rows(path))[0]
    fingerprint = run.record.get("surveys", {}).get(split, {}).get("fingerprint")
    if not rows or rows[0].get("split") != split or rows[0].get("fingerprint") != fingerprint:
        args = evaluate.make_parser().parse_args([str(run.folder.resolve()), "--split", split])
        checkpoint = checkpoints.read_checkpoint(checkpoints.find_checkpoint(run.folder))
        args.stage = list(range(1, checkpoints.last_stage(checkpoint) + 1))
        args.workers = run.args.workers
        args.data, args.data_dir = run.record["run"]["data"], run.record["run"]["data_dir"]
        rows, _ = evaluate.benchmark(args, device, run.record.get("classes"))
        processes.on_rank_zero(lambda: checkpoints.write(path, json.dumps(rows, indent=1).encode()))
    results.print_table(rows)
    return rows


def plan(argv: Sequence[str]) -> planning.Run:
    """What `train(argv)` would do: its settings, its phases and its folder."""
    return planning.settle(_parse(argv))


def make_parser(name: str | None) -> cli.Parser:
    """The flags of `train.py`, with those of the method `name`."""
    return flags.train_parser(__doc__, name)


def _parse(argv: Sequence[Any]) -> Any:
    words = [str(word) for word in argv]
    if not words or words[0] not in methods.METHODS:
        raise data.Refusal(f"the method comes first: {' or '.join(methods.METHODS)}")
    return make_parser(words[0]).parse_args(words)


def main(argv: Sequence[str] | None = None) -> None:
    """Run `train.py`."""
    argv = list(sys.argv[1:] if argv is None else argv)
    with cli.command():
        if argv and argv[0] in methods.METHODS:
            train(argv)
            return
        args = make_parser(None).parse_args(argv)
        if args.method:
            raise data.Refusal(f"the method comes first: train.py {args.method} ...")
        for name in methods.METHODS:
            own_folder = ["--out", str(args.out / name)] if args.out else []
            train([name, *argv, *own_folder])


# These names are also part of this module's interface. Their code is in `harness/`.
Phase = dcap.Phase | hct.Phase
RunSettings, SMALL, flag, add_settings = flags.RunSettings, flags.SMALL, cli.flag, cli.add_settings
Run, read_init, data_and_preset = planning.Run, planning.read_init, planning.data_and_preset
check_same_run, starting_point, Recorder = planning.check_same_run, planning.starting_point, recording.Recorder
read_splits, share_splits, note_data = run_data.read_splits, run_data.share_splits, run_data.note_data
hold_out, make_batches = run_data.hold_out, run_data.make_batches
latest_checkpoint, lock, write = checkpoints.latest_checkpoint, checkpoints.lock, checkpoints.write
append_log, rewind = checkpoints.append_log, checkpoints.rewind
hardware, choose_precision, STOP_SIGNALS = processes.hardware, processes.choose_precision, processes.STOP_SIGNALS
ignore_signals, catching_signals = processes.ignore_signals, processes.catching_signals

if __name__ == "__main__":
    main()
