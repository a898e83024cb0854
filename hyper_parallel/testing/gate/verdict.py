"""Hold the scores against the bars."""

from dataclasses import dataclass
from functools import cached_property

from hyper_parallel.testing.gate.measure import ChangedFile, Score, add_scores
from hyper_parallel.testing.gate.settings import Settings
from hyper_parallel.testing.pages import percent


@dataclass(frozen=True)
class Verdict:
    settings: Settings
    base: str
    files: list[ChangedFile]
    total: Score
    notes: list[str]

    @property
    def scope(self) -> str:
        return f"{self.base}...HEAD, with staged, unstaged and untracked changes"

    @property
    def change(self) -> Score:
        return add_scores(file.score for file in self.files)

    @cached_property
    def failures(self) -> list[str]:
        bars = self.settings
        checks = [
            ("diff coverage", self.change, "fail-under", bars.fail_under),
            *(
                (
                    f"diff coverage of {file.name}",
                    file.score,
                    "file-fail-under",
                    bars.file_fail_under,
                )
                for file in self.files
            ),
            ("total coverage", self.total, "total-fail-under", bars.total_fail_under),
        ]
        return [
            f"{what} is {percent(score.percent)}, below {key} = {bar:g}"
            for what, score, key, bar in checks
            if score.percent < bar
        ]
