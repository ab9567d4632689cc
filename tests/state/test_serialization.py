import pytest

from autopilot.state.serialization import save_file


def test_a_failed_save_is_not_put_down_to_the_error_that_the_script_is_handling(tmp_path):
    (tmp_path / "last.pt").mkdir()
    try:
        raise FileNotFoundError("the script's own")
    except OSError:
        with pytest.raises(IsADirectoryError):
            save_file({}, tmp_path / "last.pt")
