"""The gate's third answer, beside passed and failed."""


class CannotJudge(Exception):
    """The evidence is missing or cannot be trusted."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n  {remedy}")
