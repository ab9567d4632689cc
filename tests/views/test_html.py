import html
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from ruamel.yaml import YAML

from autopilot.errors import AutopilotError
from autopilot.records import End, Outcome
from autopilot.views.html import write_report
from tests.views.records import (
    decision,
    evaluation,
    hostile_run,
    rescued_run,
    start,
    step,
    steps,
    streak,
    summary_of,
)

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PATIENCE_MS = 180_000  # only a failing test waits that long


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        pytest.skip("no Chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture(scope="module")
def shared_page(browser):
    """A new page costs a new process."""
    return browser.new_page(offline=True)


@pytest.fixture
def show(shared_page, tmp_path):
    """Opens a run's report, and fails the test on any script error or request for more."""
    page, problems = shared_page, []
    page.set_default_timeout(PATIENCE_MS)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(color_scheme="light")
    page.mouse.move(0, 0)
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda sent: sent.url.startswith("file:") or problems.append(sent.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def show(records, sandboxed=False):
        out = tmp_path / "report.html"
        write_report(summary_of(records), out)
        if not sandboxed:
            page.goto(out.as_uri())
            return page
        source = html.escape(out.read_text(encoding="utf-8"))
        page.goto("about:blank")
        page.set_content(
            f'<iframe sandbox="allow-scripts" width=1000 height=700 srcdoc="{source}">'
        )
        return page.locator("iframe").element_handle().content_frame()

    yield show
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert problems == []


def ranges(page):
    return page.evaluate("plots.map(plot => [plot.scales.x.min, plot.scales.x.max])")


def test_verdict_charts_and_card_in_a_sandbox(show):
    page = show(rescued_run(), sandboxed=True)
    expect(page.locator("h1")).to_have_text(
        "Recovered Finished after 200 steps, with 1 intervention"
    )
    expect(page.locator(".caption b")).to_have_text(["Loss", "Gradient norm", "Learning rate"])
    for text in (
        "fc1.weight holds NaN",
        "steps in a row",
        "rolled back to step 50",
        "the loss is back",
    ):
        expect(page.locator("#card-1")).to_contain_text(text)
    page.get_by_text("More metrics").click()
    expect(page.locator("#more .caption b")).to_have_text(["Step time", "accuracy"])
    page.get_by_text("Show on charts").click()
    assert ranges(page) == [[10, 120]] * 5


def test_dragging_zooms_every_chart_and_a_double_click_undoes_it(show):
    page = show(rescued_run())
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=3)
    page.mouse.up()
    assert ranges(page) == [pytest.approx([50, 100], abs=1)] * 3
    expect(page.locator(".caption").nth(2)).to_contain_text("lr 0.01 at ")
    page.locator(".u-over").first.dblclick()
    assert ranges(page) == [[0, 200]] * 3


def test_the_first_screen_names_the_run_its_weights_and_the_cause(show, tmp_path):
    (tmp_path / "decisions.jsonl").touch()  # which makes it a run folder
    page = show(rescued_run())
    expect(page.locator("#name")).to_have_text(tmp_path.name)
    expect(page.locator("#summary dd").first).to_contain_text("step 200, with val_loss 0.3")
    for text in ("fc1.weight holds NaN", "check the init"):
        expect(page.locator("#summary").get_by_text(text)).to_be_in_viewport()
    assert "scale_lr" not in page.locator("header").inner_text()
    expect(page.locator(".figures div").first).to_have_text("final val loss0.3")


def test_captions_follow_the_view_and_name_their_step(show):
    page = show(rescued_run())
    captions = page.locator(".caption").first.locator("span")
    whole = ["loss 0.05 at step 200", "val_loss 0.3 at step 200"]
    expect(captions).to_have_text(whole)
    page.get_by_text("Show on charts").dispatch_event("click")
    expect(captions).to_have_text(["loss 0.08333 at step 120", "val_loss 0.5 at step 79"])
    page.get_by_text("Whole run").click()
    expect(captions).to_have_text(whole)


@pytest.mark.parametrize("values", [(6.6, 7.2), (2.3, 7.9), (1.1e-4, 1.1e-4)])
def test_a_narrow_range_on_the_log_axis_has_ticks(show, values):
    page = show([step(n, loss=values[n % 2], grad_norm=values[n % 2]) for n in range(10)])
    for button in page.get_by_text("linear").all()[::-1]:
        button.click()
    page.wait_for_function("() => plots.every(plot => plot.axes[1]._splits?.length >= 2)")
    assert page.evaluate("plots.map(plot => plot.scales.y.distr)") == [100, 100]


def test_a_finger_zooms(show):
    page = show(rescued_run())
    box, touch = page.locator(".u-over").first.bounding_box(), page.context.new_cdp_session(page)
    touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    for kind, share in (("Start", 0.25), ("Move", 0.3), ("Move", 0.5), ("End", None)):
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 50}] if share else []
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(page.locator("#range")).to_have_text("Steps 50 to 100")
    touch.detach()  # which ends the emulation


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_text_colour_has_enough_contrast(show, scheme):
    def luminance(name):
        colour = page.evaluate(f"colour('{name}')")
        parts = [int(colour[at : at + 2], 16) / 255 for at in (1, 3, 5)]
        linear = [v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in parts]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page = show(rescued_run())
    page.emulate_media(color_scheme=scheme)
    for name in ("first", "second", "quiet", "good", "warn", "bad"):
        low, high = sorted(map(luminance, (name, "panel")))
        assert high / low >= 4.5, name


def test_the_decisions_of_a_folded_card_can_be_opened(show):
    records = [start(), *steps(1, 100)]
    for n in range(1, 8):
        records += [decision(n, 10 * n, "stall", ["scale_clip_norm"], f"flat number {n}")]
        records += [Outcome(n, 10 * n + 5, "recovered" if n > 5 else "no_effect", "")]
    folded = show(records).locator("#card-6")
    expect(folded.locator("summary .badge")).to_have_text(["recovered"] * 2)
    folded.get_by_text("Step 70").click()
    expect(folded.get_by_text("flat number 7")).to_be_visible()


def test_the_discarded_stretch_is_shaded(show):
    opacity = """step => {
        const plot = plots[0];
        const at = [plot.valToPos(step, "x", true), plot.valToPos(7, "y", true)];
        return plot.ctx.getImageData(...at, 1, 1).data[3];
    }"""
    page = show(rescued_run())
    assert [page.evaluate(opacity, at) > 0 for at in (43, 53, 77, 87)] == [False, True, True, False]


def test_an_episode_has_one_card_and_one_pin_and_hides_no_decision(show):
    page = show([start(), *steps(1, 200), *streak(1, 100, 30), End(200, 0, "finished")])
    expect(page.locator("h1")).to_contain_text("31 interventions in 1 episode")
    expect(page.locator(".pin")).to_have_text(["1"])
    expect(page.locator(".card .badge")).to_have_text(["recovered"])
    for text in ("steps 100-130", "NaN number 31", "25 earlier ones are only in the journal"):
        expect(page.locator(".card")).to_contain_text(text)
    page.get_by_text("Step 129: skip_step").click()
    expect(page.get_by_text("NaN number 30")).to_be_visible()
    assert page.evaluate("run.marks.map(mark => mark.step)") == list(range(100, 131))


def test_the_config_is_shown_as_yaml(show):
    opening = start()
    opening.config = {"policies": [{"when": ["nan"], "do": ["stop"]}], "name": "<b>x</b>"}
    assert (
        YAML(typ="safe").load(show([opening]).locator("#config").text_content()) == opening.config
    )


def test_a_caption_reads_no_value_from_outside_the_view(show):
    page = show(rescued_run())
    page.evaluate("zoom(90, 140)")
    captions = page.locator(".caption").first.locator("span")
    expect(captions).to_have_text(["loss 0.07143 at step 140", "val_loss"])
    page.locator(".u-over").first.hover()
    expect(captions.last).to_have_text("val_loss")


def test_a_restart_has_one_mark_and_another_resume_has_its_own(show):
    died = decision(1, 51, "job_died", ["restart"])
    page = show([start(), *steps(1, 60), start(50), died, *steps(51, 90), start(80, 1)])
    assert page.evaluate("[run.resumes, run.marks.map(mark => mark.step)]") == [[80], [51]]


def test_a_pin_marks_its_card(show):
    page = show([start(), *steps(1, 200), decision(1, 20), decision(2, 150, "stall")])
    for number in ("2", "1"):
        page.locator(".pin", has_text=number).click()
        expect(page.locator(".chosen .number")).to_have_text([number])


def test_validation_is_charted_before_many_training_metrics_and_the_rest_are_named(show):
    many = {f"a{number:03}": 1.0 for number in range(120)}
    page = show([step(1, loss=1.0, **many), evaluation(1, 1.0, val_accuracy=0.5)])
    page.get_by_text("More metrics").click()
    expect(page.locator("#more .caption b").first).to_have_text("val_accuracy")
    expect(page.locator("#more p")).to_contain_text("a011")
    expect(page.locator(".figures")).to_contain_text("val_accuracy")


def test_evidence_has_room_on_a_phone(show):
    earlier = decision(1, 5, evidence={"moved": "some words of evidence"})
    page = show([start(), earlier, Outcome(1, 6, "recurred", ""), decision(2, 6)])
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_text("Step 5: skip_step").click()
    assert page.locator(".earlier td").bounding_box()["width"] > 120


def test_text_from_the_run_stays_text(show):
    page = show(hostile_run())
    page.get_by_text("More metrics").click()
    expect(page.locator("#more .caption b")).to_contain_text("</script><img src=x")
    expect(page.locator("#card-1 h3")).to_contain_text("</script><img src=x")
    assert page.locator("img").count() == 0 and "hunter2" not in page.content()


@pytest.mark.parametrize(
    "losses",
    [[], [1.0], [float("nan")] * 3, [-1.0, -1.0], [0.0, 0.0], [1e-300, 1.0, 1e300], [1e-30, 1e38]],
)
def test_odd_curves_draw(show, losses):
    page = show([step(n, loss=loss) for n, loss in enumerate(losses)])
    assert page.locator("canvas").count() == bool(losses)


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(show, tmp_path):
    page = show([*steps(1, 30_000), step(30_001, loss=500.0), *steps(30_002, 60_000)])
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    assert page.evaluate("plots[0].scales.y.max") >= 500
    assert page.evaluate("curves[0].step.at(-2) - curves[0].step.at(-3)") > 4  # the tail is merged


def test_an_unwritable_path_is_named(tmp_path):
    with pytest.raises(AutopilotError, match="cannot write the report to"):
        write_report(summary_of([]), tmp_path)
