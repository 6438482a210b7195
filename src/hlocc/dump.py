"""The files that `dump_to` asks for."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path

from hlocc.errors import Error
from hlocc.files import whole_file


class Dump:
    """The files of one compile: `hlocc_0007.NAME.WHAT`, with the number after the highest in the folder."""

    def __init__(self, folder: str, module_name: str) -> None:
        self._folder, self._name = folder, re.sub(r"[^\w-]", "_", module_name)[:100]
        self._prefix = ""

    def write(self, what: str, content: str | bytes) -> None:
        if self._folder != "-":
            try:
                self._write_file(what, content.encode(errors="surrogatepass") if isinstance(content, str) else content)
            except OSError as error:
                raise Error(f"cannot dump to {self._folder}: {error.strerror}") from None
        elif isinstance(content, str):
            sys.stdout.write(f"*** {self._name}.{what} ***\n{content.rstrip()}\n\n")

    def _write_file(self, what: str, data: bytes) -> None:
        folder = Path(self._folder)
        folder.mkdir(parents=True, exist_ok=True)
        while not self._prefix:
            numbers = [int(match[1]) for path in folder.iterdir() if (match := re.match(r"hlocc_(\d+)\.", path.name))]
            prefix = f"hlocc_{max(numbers, default=-1) + 1:04}.{self._name}"
            path = folder / f"{prefix}.{what}"
            with suppress(FileExistsError), whole_file(path) as file:
                file.write(data)
                file.flush()
                path.touch(exist_ok=False)  # fails if another compile was quicker
                self._prefix = prefix
                return
        with whole_file(folder / f"{self._prefix}.{what}") as file:
            file.write(data)
