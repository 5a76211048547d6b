"""A file's text, for both readers."""

import json
import os

FilePath = str | os.PathLike[str]


def read_text(path: FilePath, most_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32. Other bytes become U+FFFD, which only a comment can hold."""
    with open(os.fspath(path), "rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(
            f"{path} is larger than the limit of {most_bytes >> 20} MiB. Split it into smaller files."
        )
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line}: found a zero byte, so this is not a text file. Unpack it if it "
            "is compressed, or save it as plain text (in OpenFermion, with plain_text=True)."
        )
    return text
