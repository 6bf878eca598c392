"""What `pinlane.check` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One mistake in a loader."""

    kind: str
    """One of "repeated_draws", "duplicate_items", "epoch_not_set", "shared_samples",
    "not_repeatable", "resume" and "differs_from_reference"."""
    attribute: str
    """Where the mistake is, starting from the loader, such as `dataset.transform.rng`."""
    problem: str
    """What goes wrong."""
    fix: str
    """The one change that mends it."""

    def __str__(self) -> str:
        return f"{self.attribute}: {self.problem}\n  Fix: {self.fix}"


@dataclass
class CheckReport:
    """The result of `check`. It prints as a short report."""

    findings: list[Finding] = field(default_factory=list)
    """The mistakes that were found."""
    passed: list[str] = field(default_factory=list)
    """What was tried and found right."""
    not_judged: list[str] = field(default_factory=list)
    """What could not be judged, and why."""

    @property
    def ok(self) -> bool:
        """Whether no mistake was found. See `not_judged` for what that leaves open."""
        return not self.findings

    def __str__(self) -> str:
        count = len(self.findings)
        headline = f"{count or 'no'} mistake{'s' * (count != 1)} found"
        lines = [f"pinlane check: {headline if count or self.passed else 'nothing was judged'}"]
        lines += map(str, self.findings)
        if self.passed:
            lines.append(f"Passed: {'; '.join(self.passed)}.")
        lines += [f"Not judged: {note}" for note in self.not_judged]
        return "\n".join(_printable(line) for line in lines)

    __repr__ = __str__  # for notebooks


class CannotJudge(Exception):
    """Ends one part of a check. Its message says why."""


class TrialFailed(CannotJudge):
    """The loader raised an exception in a child process."""


def _printable(text: str) -> str:
    """Paths and error messages are the user's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
