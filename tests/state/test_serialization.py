import numpy as np
import pytest
import torch

from autopilot import AutopilotError
from autopilot.state.serialization import load_file, save_file


class Image(torch.Tensor):
    pass


def reloaded(value, folder):
    save_file({"value": value}, folder / "state.pt")
    return load_file(folder / "state.pt")["value"]


@pytest.mark.parametrize(
    "value",
    [b"", 1 << 3000, np.datetime64("2020-01-01"), np.timedelta64(3, "s"), np.longdouble(1)],
    ids=lambda value: type(value).__name__,
)
def test_what_would_make_the_whole_file_unloadable_is_refused(value, tmp_path):
    with pytest.raises(AutopilotError, match="add_safe_globals"):
        save_file({"value": value}, tmp_path / "state.pt")


def test_bytes_and_a_generators_long_integers_come_back(tmp_path):
    state = np.random.default_rng(0).bit_generator.state | {"seed": b"\xff"}
    assert reloaded(state, tmp_path) == state


def test_a_tensor_subclass_comes_back_plain_unless_it_is_allowed(tmp_path):
    image = torch.arange(3.0).as_subclass(Image)
    found = reloaded(image, tmp_path)
    assert type(found) is torch.Tensor and found.tolist() == [0, 1, 2]
    with torch.serialization.safe_globals([Image]):
        assert type(reloaded(image, tmp_path)) is Image


@pytest.mark.parametrize("align", [False, True])
def test_a_structured_array_keeps_its_fields(align, tmp_path):
    replay = np.ones(2, np.dtype([("done", "?"), ("seen", "f8", (2,))], align=align))
    found = reloaded(replay, tmp_path)
    assert found.dtype == replay.dtype and (found == replay).all()


def test_a_failed_save_is_not_put_down_to_the_error_that_the_script_is_handling(tmp_path):
    (tmp_path / "last.pt").mkdir()
    try:
        raise FileNotFoundError("the script's own")
    except OSError:
        with pytest.raises(IsADirectoryError):
            save_file({}, tmp_path / "last.pt")
