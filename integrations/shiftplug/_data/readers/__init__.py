"""Each kind of file or folder that holds images.

To add a format, write a module here with `reads(path) -> bool` and `read(path) -> ImageSet`, and name it in `READERS`.
"""

READERS = [
    "npz",
]
