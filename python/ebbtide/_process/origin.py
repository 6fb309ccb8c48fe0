"""The line of code to blame for a new object."""

import os
import sys
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


def _is_library(file: str) -> bool:
    return file.startswith(_STANDARD) or "/site-packages/" in file or "/dist-packages/" in file


def caller() -> str:
    """The innermost line of the program's own code, or else of a library's."""
    chosen = None
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        if file.startswith(_OURS):
            continue
        if not _is_library(file):
            chosen = frame
            break
        chosen = chosen or frame
    if chosen is None:
        return "ebbtide"
    text = f"{chosen.f_code.co_filename}:{chosen.f_lineno} in {chosen.f_code.co_name}"
    return text.encode(errors="backslashreplace").decode()
