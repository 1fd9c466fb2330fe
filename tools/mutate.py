"""Check the tests: plant plausible mistakes in a copy of the checkout, one at a time; each must fail a test.

python -m tools.mutate [FILE...]        such as hct.py (default: all). The tests must pass first.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MISTAKES = {  # for each file: the right code, and what replaces it
    "spectral.py": [
        ("(outgoing + incoming)", "(2 * outgoing)"),
        ("(columns[:, None] - columns).abs() <= 1", "(columns[:, None] - columns).abs() < 1"),
        ("u = eigenvectors[..., -k:]", "u = eigenvectors[..., :k]"),
        ("u = eigenvectors[:, :k]", "u = eigenvectors[:, 1 : k + 1]"),
        ("edge_weights * at_neighbours(scale, neighbours)", "edge_weights * scale[..., None]"),
        ("(counts - k).abs().argmin", "(counts - k).abs().argmax"),
        ("power / 2", "power"),
        ("within / 2", "within"),
        ("    edge_weights.diagonal(dim1=1, dim2=2).zero_()", "    pass"),
    ],
    "dcap.py": [
        ("queries @ directions.mT", "queries @ centroids.mT"),
        ("embeddings[:, :, :shot]", "embeddings[:, :, : shot + 1]"),
        ("attention.detach()", "attention"),
        ("smoothing = 1 - attention", "smoothing = attention"),
        ("return (log_alpha.exp() * log_alpha)", "return -(log_alpha.exp() * log_alpha)"),
        ("F.logsigmoid(scores).log_softmax", "scores.log_softmax"),
        ('start and "classifier.weight" in start and ', ""),
        ('name.startswith("pooling")', 'name.startswith("pooling.score")'),
        ("cells / n]", "cells / n**2]"),
        ("step >= drop", "step > drop"),
        ('"orthogonal": False', '"orthogonal": True'),
        ("velocity.mul_(0.9)", "velocity.mul_(0)"),
        ("(area, 1.0) if area < 1 else None", "None"),
        ("0.4 * _orthogonalise(direction.flatten(1))", "0.4 * direction.flatten(1)"),
    ],
    "hct.py": [
        ("_kl_divergence(log_class, log_image)", "_kl_divergence(log_image, log_class)"),
        ("(teacher_logits - self.centre)", "teacher_logits"),
        ("if s != t:", "if True:"),
        ("logits[:, :2] /", "logits /"),
        ("to_patches / to_patches.sum(dim=-1, keepdim=True).clamp(min=1e-30)", "to_patches"),
        ("momentum = cosine", "momentum = 1 - cosine"),
        ("lr=lr * s.surrogate_lr", "lr=lr"),
        ("        self.teacher.eval()\n", ""),
        ("grid_adjacency(height, width", "grid_adjacency(width, height"),
        ("logits /= s.heads", "logits /= 1"),
        (") / (1 - probability)", ")"),
        ("min(epoch / 30, 1)", "epoch / 30"),
        ("epoch < 250", "epoch < 25"),
        ("_setting(2e-3,", "_setting(2e-2,"),
        ('["velocity"].mul_(0.9)', '["velocity"].mul_(0)'),
        ("student.sets[0].modules()", "student.modules()"),
        ("    solver=s.solver", '    solver="eigh"'),
        ('released=s.pooling == "released"', "released=False"),
        ("area=s.local_area", "area=s.global_area"),
        ("blur=(c, 0.1 * c), solarise=(0, 0.2 * c)", "blur=(0.1 * c, c), solarise=(0, 0.2 * c)"),
        ("solarise=(0, 0.2 * c)", "solarise=(0.2 * c, 0)"),
        ("of_column = line.repeat(side, 1)", "of_column = of_row"),
        ("0.02 * math.sqrt(384 / width)", "0.02"),
    ],
    "data.py": [
        ("np.where(taken, top, pick)", "pick"),
        ("(top + 1)).astype", "top).astype"),
        ("(self.seed, 1, step)", "(self.seed, 1)"),
        ("(self.seed, 2, epoch)", "(self.seed, 2)"),
        ("slice(self.rank, None, self.world)", "slice(0, None, self.world)"),
        ("checksum if shorter_side > readers.SMALL_SIDE else hashlib", "hashlib"),
    ],
    "readers/cifar.py": [
        ("reshape(-1, 3, 32, 32)", "reshape(-1, 3, 32, 32).swapaxes(2, 3)"),
        (".difference(val, test)", ".difference(val)"),
        ('tractor",\n        "test": "baby bed', 'bed",\n        "test": "baby tractor'),
    ],
    "evaluate.py": [
        ("(len(images) - shot)", "len(images)"),
        ("prototypes, images[..., shot:]", "prototypes, images[..., shot - 1 : -1]"),
        ("support_labels, classifier)", 'support_labels, "centroid")'),
        ("1.96 * spread", "spread"),
        ("is_classmate[rows, indices] = False", "pass"),
    ],
    "train.py": [
        ("self.scaler.scale(fraction * loss)", "self.scaler.scale(loss)"),
        ("self.scaler.unscale_(self.optimizer)", "pass"),
        ("if start.step == 0:", "if False:"),
        ("        self.optimizer.zero_grad()\n", ""),
        ('self.optimizer.load_state_dict(state["optimizer"])', "pass"),
        ("range(start.step, last_step)", "range(last_step - start.step)"),
    ],
    "harness/checkpoints.py": [("symptom = how_it_diverged(model)", "symptom = None")],
    "harness/recorder.py": [("is_best = score >= self.best", "is_best = True")],
    "harness/phases.py": [("train.subset(~is_held_out)", "train")],
    "harness/provenance.py": [(">= 0.9 * min(", ">= 0 * min(")],
}
_TESTS = {  # the files that should notice. `test_stored.py` is never one: it shows a change, but not what is wrong
    "data.py": "images views",
    "readers/cifar.py": "readers",
    "evaluate.py": "all evaluate classifier",
    "train.py": "step runs",
    "harness/checkpoints.py": "evaluate",
    "harness/recorder.py": "runs",
    "harness/phases.py": "runs",
    "harness/provenance.py": "leaks",
}


def main() -> None:
    """Print which test catches each mistake, and exit non-zero if any goes uncaught."""
    if unknown := set(sys.argv[1:]) - MISTAKES.keys():
        sys.exit(f"{__doc__}\n{min(unknown)} is not one of {', '.join(MISTAKES)}")
    root, missed = Path(__file__).parent.parent, 0
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(
            root, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "runs", "in-progress", "__pycache__")
        )
        for file in sys.argv[1:] or MISTAKES:
            source = (root / file).read_text(encoding="utf-8")
            for right, wrong in MISTAKES[file]:
                if source.count(right) != 1:
                    sys.exit(f"error: {file} has changed: {right!r} must occur once")
                (copy / file).write_text(source.replace(right, wrong), encoding="utf-8")
                names = _TESTS.get(file, "recipes all pieces pooling settings step").split()
                sections = ["test_all.py" if name == "all" else f"tests/test_{name}.py" for name in names]
                command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", *sections]
                lines = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout.splitlines()
                caught = next((line.split()[1] for line in lines if line.startswith("FAILED")), None)
                missed += not caught
                print(f"{file}: {wrong.strip() or 'no ' + right.strip()}  ->  {caught or 'NOT CAUGHT'}", flush=True)
            (copy / file).write_text(source, encoding="utf-8")
    sys.exit(f"{missed} mistakes were not caught" if missed else 0)


if __name__ == "__main__":
    main()
