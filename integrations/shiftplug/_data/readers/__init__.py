"""Each kind of file that holds images.

To add a format, write a module here with `reads(path) -> bool` and `parts(paths, options) -> list[Part]`, and name it
in `READERS`. It is given one file, or all its files of one folder.
"""

READERS = [
    "npz",
    "parquet",
]
