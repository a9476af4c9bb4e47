"""A user's names as text that a terminal, a file and a font can all take."""

import re

# Control characters; line separators; what XML forbids; and surrogates, which stand for bytes that are not UTF-8
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text` on one line. A control character is spelled as in Python, `\n`, and so is a stray byte, `\xe9`."""
    return _UNPRINTABLE.sub(lambda found: _spelled(found[0]), text)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # as `os.fsdecode` keeps a byte
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
