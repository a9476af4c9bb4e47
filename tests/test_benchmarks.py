"""The benchmarks' command. No timing is asserted."""

import pytest

from benchmarks import floors, jobs, speed
from benchmarks.__main__ import COMMANDS, app


@pytest.mark.parametrize("name", [name for commands in COMMANDS.values() for name in commands])
def test_each_command_loads_and_has_help(name, capsys):
    app([name, "--help"], result_action="return_value")
    assert f"Usage: python -m benchmarks {name}" in capsys.readouterr().out


def test_each_row_of_the_speed_table_has_its_job_and_its_floors():
    for row in speed.ROWS:
        assert row.through == speed.COMMAND or callable(getattr(jobs, row.job))
        assert all(callable(getattr(floors, name)) for name in row.floors.split(","))


def test_a_process_gives_the_seconds_that_it_prints_and_a_failure_stops_the_table(tmp_path):
    assert speed.run(["-c", "print('timed', 12.5)"], tmp_path, 1).seconds == 12.5
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        speed.run(["-c", "1 / 0"], tmp_path, 1)
