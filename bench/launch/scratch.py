"""Temporary folders that are deleted even if bench is killed."""

import tempfile

from bench.launch import process


class ScratchFolder(tempfile.TemporaryDirectory[str]):
    def __init__(self, prefix: str = "bench-") -> None:
        super().__init__(prefix=prefix, ignore_cleanup_errors=True)
        process.delete_with_bench(self.name)

    def cleanup(self) -> None:
        super().cleanup()
        process.delete_with_bench(self.name, False)
