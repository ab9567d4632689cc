"""Contracts with W&B's private APIs. A failure here means that W&B has changed one."""

import pytest
import wandb

from autopilot.trackers import wandb_private
from tests.trackers.support import OfflineRun


def test_the_hook_runs_while_the_run_still_takes_data():
    with wandb.init() as run:
        wandb_private.call_before_finish(run, lambda: run.log({"late": 1}))
    assert OfflineRun(run.id).curve("late", axis="_step") == [(0, 1)]


@pytest.mark.parametrize("url", ["https://wandb.example.invalid", "http://127.0.0.1:8080"])
def test_a_key_is_found_where_wandb_login_puts_it(url, monkeypatch, tmp_path):
    wbnetrc = pytest.importorskip("wandb.sdk.lib.wbauth.wbnetrc")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    settings = wandb.Settings(base_url=url)
    assert not wandb_private.has_api_key(settings)
    wbnetrc.write_netrc_auth(host=url, api_key="x" * 40)  # writes the file, and connects nowhere
    assert wandb_private.has_api_key(settings)
    assert not wandb_private.has_api_key(wandb.Settings(base_url="http://other.example.invalid"))


def test_a_sweep_is_recognised_and_can_be_stepped_out_of(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")
    with wandb_private.outside_sweep(), wandb.init(id="own") as run:
        assert run.id == "own" and not run.sweep_id
    assert wandb_private.is_in_sweep(wandb.setup().settings)
