import pickle
from pathlib import Path

import pytest
from torch.distributed.checkpoint import metadata

from autopilot.state.sharded import FOLDER, read_index

ENCODING = metadata._MEM_FORMAT_ENCODING


class ByName:
    """Pickles as an enum's member does in the first releases of Python 3.11."""

    def __init__(self, *owner_and_name):
        self.owner_and_name = owner_and_name

    def __reduce__(self):
        return getattr, self.owner_and_name


def read_back(value):
    Path(FOLDER).mkdir()
    Path(FOLDER, ".metadata").write_bytes(pickle.dumps(metadata.Metadata({}, planner_data=value)))
    return read_index(Path()).planner_data


def test_an_enum_that_was_stored_by_name_is_read():
    assert (
        read_back(ByName(ENCODING, "TORCH_CONTIGUOUS_FORMAT")) is ENCODING.TORCH_CONTIGUOUS_FORMAT
    )


@pytest.mark.parametrize("owner", [ENCODING, metadata.Metadata])
def test_no_other_attribute_can_be_reached(owner):
    with pytest.raises(pickle.UnpicklingError, match="__init__"):
        read_back(ByName(owner, "__init__"))
