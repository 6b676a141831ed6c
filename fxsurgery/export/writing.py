"""Open a file for PyTorch's archive writer, which aborts the process if a write raises."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class _Patient(io.BufferedWriter):
    """Keeps the first error for later, and from then on only pretends to write."""

    error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            if self.error is None:
                super().write(data)
        except BaseException as error:
            self.error = error
        return memoryview(data).nbytes


@contextmanager
def archive_file(path: Path) -> Iterator[IO[bytes]]:
    with _Patient(io.FileIO(path, "w")) as file:
        yield file
        if file.error is not None:
            raise file.error
