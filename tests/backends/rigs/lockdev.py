"""Real torch with an out-of-tree accelerator that can pin and do nothing else."""

from benchmarks import lockdev


class Lockdev:
    name = "torch"

    def __init__(self):
        self.locked_bytes = lockdev.install()
