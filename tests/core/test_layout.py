"""What the layout promises beyond import-linter's rules."""

import re
import textwrap

import numpy as np

import shiftplug
from shiftplug._data import readers
from support import ROOT, toy_data

SOURCE = ROOT / "integrations/shiftplug"


def test_only_the_outer_layers_name_a_plugin_or_its_options():
    inner = (file for file in SOURCE.glob("_*/**/*.py") if file.name != "legacy.py")
    code = {file: re.sub(r'""".*?"""', "", file.read_text(), flags=re.DOTALL) for file in inner}
    assert len(code) > 80
    assert [file for file in code if re.search(r"vdp|dc.fast|real_batch|cuda_graphs", code[file])] == []


def test_a_reader_is_one_new_file_and_one_line(tmp_path, monkeypatch):
    (tmp_path / "rows.py").write_text(
        textwrap.dedent("""
        import numpy as np
        from shiftplug._data.arrays import from_arrays
        from shiftplug._data.parts import Part

        def reads(path):
            return path.suffix == ".rows"

        def parts(paths, options):
            return [Part(read=lambda path=path: read(path), name=path.stem) for path in paths]

        def read(path):
            table = np.loadtxt(path, int)
            return from_arrays(table[:, 1:].reshape(-1, 4, 4), table[:, 0], source=str(path))
        """)
    )
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    monkeypatch.setattr("shiftplug._data.layouts.files.READERS", [*readers.READERS, "rows"])
    images, labels = toy_data(2, (1, 4, 4))
    (folder := tmp_path / "data").mkdir()
    np.savetxt(folder / "day1.rows", np.c_[labels, images.flatten(1)], "%d")
    np.savez(folder / "day2.npz", images=images, labels=labels)
    sets = [shiftplug.load_data(folder / "day1.rows"), *shiftplug.load_domains(folder).values()]
    assert [(each[5][0].tolist(), each[5][1]) for each in sets] == [((images[5] / 255).tolist(), 2)] * 3
