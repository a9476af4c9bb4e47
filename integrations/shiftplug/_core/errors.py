"""The one exception that means "your input is wrong", and helpers for its one-line messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

# Control characters; line separators; what XML forbids; and surrogates, which stand for bytes that are not UTF-8
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff\ud800-\udfff]")

# A URL with a user, a query, or a camera's path. `Path` leaves it one slash, and a password may hold spaces.
_PRIVATE_URL = re.compile(
    r"""(\w+://|\b(?:rtsp|rtmp|http)s?:/)(?:.*@|\S*[?=]|(?:(?<=rt[sm]p://)|(?<=rt[sm]ps://))\S*/)\S*?(?=['",;:]*(\s|$))""",
    re.IGNORECASE,
)


def without_passwords(message: str) -> str:
    """Each URL that may hold one is cut to its scheme: rtsp://..."""
    return _PRIVATE_URL.sub(r"\1...", message)


def printable(text: str) -> str:
    r"""`text` on one line. A control character is spelled as in Python, `\n`, and so is a stray byte, `\xe9`."""
    return _UNPRINTABLE.sub(lambda found: _spelled(found[0]), text)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # as `os.fsdecode` keeps a byte
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


# The CPU's allocator, MPS, and CUDA's libraries raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED|Invalid buffer size"
)


class ShiftplugError(ValueError):
    """Bad input. It is a `ValueError`, whose message is one line that names the cause.

    Example:
        >>> try:
        ...     shiftplug.adapt("source", model, speed=2)
        ... except shiftplug.ShiftplugError as error:
        ...     print(error)
        source: unknown option 'speed'; valid options: none
    """

    def __str__(self) -> str:
        return without_passwords(printable(super().__str__()))  # it may quote a user's names


class Unsuitable(ShiftplugError):
    """A method lacks its kind of model, or its images. `benchmark` leaves it out, even if an option has reached it."""


class WrongKindOfFile(ShiftplugError):
    """The file has another format. The caller that catches this lists the supported formats."""


def memory_failure(error: BaseException | None) -> BaseException | None:
    """`error`, or the cause of it, that says that memory ran out; or None."""
    if error is None or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return error
    says_so = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    return error if says_so else memory_failure(error.__cause__)


def one_line(error: BaseException) -> str:
    """Another library's exception, as one short line."""
    text = " ".join(str(error).split())
    if len(text) > 240:
        text = f"{text[:240]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def describe_error(error: BaseException) -> str:
    """Any exception, to follow a colon in one of our messages."""
    return str(error) if isinstance(error, ShiftplugError) else one_line(error)


@contextmanager
def refusing(message: str) -> Iterator[None]:
    """Report any failure in the block as `message`, with the cause in brackets. Running out of memory passes."""
    try:
        yield
    except Exception as error:
        if memory_failure(error):
            raise
        raise ShiftplugError(f"{message} ({describe_error(error)})") from error


def check_version(found: int, newest: int) -> None:
    """Refuse a file that a later release saved."""
    if found > newest:
        raise ShiftplugError(f"its format version is {found}, and this shiftplug reads up to {newest}; upgrade it")


def short_list(names: Iterable[str], most: int = 5) -> str:
    """A list of names, cut to fit on a line."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def in_words(parts: Sequence[str], last: str = " and ") -> str:
    """As in "a, b and c"."""
    return last.join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Check a count or a seed."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise ShiftplugError(f"{name} must be a whole number from {least} to 2^63 - 1, not {value!r}")
    return int(value)
