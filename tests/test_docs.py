"""The docs are true: their code runs, their YAML loads, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from autopilot import journal
from autopilot.config.loading import load_config
from autopilot.journal.verify import replay
from autopilot.records import Outcome

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(code):
    Path("snippet.py").write_text(code)
    return runpy.run_path("snippet.py")


def test_the_readmes_first_loop_is_rescued_as_it_says():
    names = run(blocks(PAGES[0], "python")[0])
    pilot = names["pilot"]
    pilot.close()
    assert names["loss"] < 0.01 and replay(journal.read(pilot.run_dir)).verified
    assert "; ".join(pilot.decisions[0].changes) in PAGES[0].read_text()
    (outcome,) = (r for r in journal.read(pilot.run_dir) if isinstance(r, Outcome))
    assert f"step {outcome.step}: {outcome.verdict}" in PAGES[0].read_text()
    assert Path("mlflow.db").exists() and (pilot.run_dir / "report.html").exists()


def test_the_readmes_second_loop_learns_and_has_nothing_left_to_do_when_run_again():
    code = blocks(PAGES[0], "python")[1].replace(
        "resume=True", "resume=True, config={'tracker': None}"
    )
    first, second = run(code), run(code)
    assert first["pilot"].steps == second["pilot"].steps == 250
    assert (second["model"](second["x"]).argmax(1) == second["y"]).float().mean() > 0.95


def test_the_custom_detector_and_action_register():
    (code,) = blocks(ROOT / "docs" / "policies.md", "python")
    assert load_config(run(code)["config"]).policies[0].do[0].layer == "head"


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "yaml")], ids=lambda p: p.name)
def test_every_yaml_block_loads(page):
    for text in blocks(page, "yaml"):
        Path("block.yaml").write_text(text)
        assert load_config("block.yaml") != load_config(None)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_every_policy_in_the_text_loads(page):
    for policy in re.findall(r"`(\{when: .*?\})`", page.read_text()):
        Path("policy.yaml").write_text(f"policies: [{policy}]")
        assert load_config("policy.yaml") != load_config(None)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda p: p.name)
def test_every_shipped_config_loads(path):
    assert load_config(path) != load_config(None)


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == reference + "\n", "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_maintainers_are_sent_to_exist(page):
    named = re.findall(r"`([\w/]+/(?:\w+\.(?:py|yaml))?)`", (ROOT / page).read_text())
    folders = [ROOT, ROOT / "autopilot", ROOT / "autopilot" / "integrations"]
    missing = {name for name in named if not any((folder / name).exists() for folder in folders)}
    assert named and not missing
