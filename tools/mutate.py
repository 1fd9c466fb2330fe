"""Do the tests bite? Plant plausible mistakes in a copy of the checkout, one at a time; each must fail a test.

python -m tools.mutate [FILE...]        such as hct.py (default: all). The tests must pass first.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MISTAKES = {  # for each file: the right code, and what replaces it
    "spectral.py": [
        ("logits.gather(2, near) + logits.mT.gather(2, near)", "2 * logits.gather(2, near)"),
        ("(columns[:, None] - columns).abs() <= 1", "(columns[:, None] - columns).abs() < 1"),
        ("near)).eigenvectors[..., -k:]", "near)).eigenvectors[..., :k]"),
        ("scale[..., None] * weights * at_neighbours(scale, near)", "scale[..., None] ** 2 * weights"),
        ("power / 2", "power"),
        ("within / 2", "within"),
    ],
    "dcap.py": [
        ("queries @ F.normalize(centroids, dim=-1).mT", "queries @ centroids.mT"),
        ("embeddings[:, :, :shot])", "embeddings[:, :, : shot + 1])"),
        ("attention.detach()", "attention"),
        ("smoothing = 1 - of_queries", "smoothing = of_queries"),
        ("return (log_alpha.exp() * log_alpha)", "return -(log_alpha.exp() * log_alpha)"),
        ("F.logsigmoid(scores).log_softmax", "scores.log_softmax"),
        ('requires_grad_(s.pretraining == "none")', "requires_grad_(True)"),
        ("step >= drop", "step > drop"),
    ],
    "hct.py": [
        ("(surrogate, image) if released", "(image, surrogate) if released"),
        ("(self.seen[-1] - self.centre)", "self.seen[-1]"),
        ("2 * (student.shape[1] - 1)", "2 * student.shape[1]"),
        ("logits[:, :2] /", "logits /"),
        ("attention / attention.sum(dim=-1, keepdim=True).clamp(min=1e-30)", "attention"),
        ("share = 1 - cosine", "share = cosine"),
        ("lr=lr * s.surrogate_lr", "lr=lr"),
        ("        self.teacher.eval()\n", ""),
        ("1 if released else s.heads", "1"),
        (" / (1 - chance) if chance", " if chance"),
    ],
    "data.py": [
        ("np.where((picks[..., :j] == pick[..., None]).any(axis=-1), top, pick)", "pick"),
        ("(top + 1)).astype", "top).astype"),
        ("(self.seed, 2, epoch)", "(self.seed, 2)"),
        ("everyone[self.rank :: self.world]", "everyone[:: self.world]"),
        ("reshape(-1, 3, 32, 32)", "reshape(-1, 3, 32, 32).swapaxes(2, 3)"),
        ("~(val | test)", "~val"),
    ],
    "evaluate.py": [
        ("(right.sum(dim=1) - of_drawn)", "right.sum(dim=1)"),
        ("images[..., shot:] if queries", "images[..., shot - 1 : -1] if queries"),
        ("1.96 * spread", "spread"),
        ("model.eval().requires_grad_(False)", "model.requires_grad_(False)"),
    ],
    "train.py": [
        ("self.scaler.scale(share * loss)", "self.scaler.scale(loss)"),
        ("        self.optimizer.zero_grad()\n", ""),
        ('("phase", "optimizer", "scaler")', '("phase", "scaler")'),
        ("sampler=range(first, limit)", "sampler=range(limit - first)"),
        ("split.subset(~held), split.subset(held)", "split, split.subset(held)"),
        ('is_best = scheduled and np.mean(scores["validation"]) > self.best', "is_best = scheduled"),
    ],
}


def main() -> None:
    """Print which test catches each mistake, and exit non-zero if any goes uncaught."""
    if unknown := set(sys.argv[1:]) - MISTAKES.keys():
        sys.exit(f"{__doc__}\n{min(unknown)} is not one of {', '.join(MISTAKES)}")
    root, missed = Path(__file__).parent.parent, 0
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(root, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        for file in sys.argv[1:] or MISTAKES:
            source = (root / file).read_text(encoding="utf-8")
            for right, wrong in MISTAKES[file]:
                if source.count(right) != 1:
                    sys.exit(f"error: {file} has changed: {right!r} must occur once")
                (copy / file).write_text(source.replace(right, wrong), encoding="utf-8")
                section = f"test_all.py::Test{file.removesuffix('.py').title()}"
                command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", "-k", "not true_shapes", section]
                lines = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout.splitlines()
                caught = next((line.split()[1] for line in lines if line.startswith("FAILED")), None)
                missed += not caught
                print(f"{file}: {wrong.strip() or 'no ' + right.strip()}  ->  {caught or 'NOT CAUGHT'}", flush=True)
            (copy / file).write_text(source, encoding="utf-8")
    sys.exit(f"{missed} mistakes were not caught" if missed else 0)


if __name__ == "__main__":
    main()
