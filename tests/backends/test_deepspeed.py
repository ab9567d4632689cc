"""Real DeepSpeed on two ranks. These scenes are also the contract tests of its private names."""

from tests.distributed import cluster
from tests.survival import launch


def import_libraries():
    from tests.backends import deepspeed_job

    deepspeed_job.import_deepspeed()
    from tests.backends import deepspeed_frameworks  # noqa: F401


def play_scenes():
    from tests.backends import deepspeed_frameworks, deepspeed_job, deepspeed_scenes

    deepspeed_job.connect()
    for scene in (*deepspeed_scenes.SCENES, *deepspeed_frameworks.SCENES):
        scene()


def test_every_scene_on_two_ranks(monkeypatch):
    monkeypatch.setattr(launch, "DEADLINE", 5 * launch.DEADLINE)
    assert cluster.run(2, play_scenes, prepare=import_libraries) == [0, 0]
