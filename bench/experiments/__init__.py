"""The experiments behind bench/run. docs/experiments.md gives their method."""


class BenchError(Exception):
    """A failure that the user can mend: its cause, and the way out."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"error: {cause}\nhelp: {way_out}")
