from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autopilot import steering
from autopilot.steering import parse_actions
from tests.integrations.kit import QUIET, Job
from tests.survival import launch


def test_a_trainers_run_takes_a_new_clip_and_a_stop(trainer):
    callback, answers = trainer.Callback(QUIET, "run"), []
    commands = {3: "scale_clip_norm: 2", 6: "stop"}

    def steer(net, step):
        if step in commands:
            command = parse_actions([commands[step]])
            answers.append(pool.submit(steering.send, Path("run"), command, launch.DEADLINE))
            launch.wait_until(lambda: any(Path("run/steering").glob("*.request")))
            callback.pilot._run.monitor.poll()

    with ThreadPoolExecutor() as pool:
        trainer.train(Job(20, clip=1.0, after_step=steer), callback)
    assert [answer.result().message for answer in answers] == [
        "raised the clip norm from 1 to 2",
        "stopped the run",
    ]
    assert launch.verified("run") == [
        (4, "operator", ["scale_clip_norm"]),
        (7, "operator", ["stop"]),
    ]
    assert (launch.ending("run").step, launch.ending("run").status) == (7, "stopped")
