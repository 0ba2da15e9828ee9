"""Tests of the HTML report in Chromium."""

import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from PIL import Image
lazy from playwright.sync_api import sync_playwright

import cpbatch
from conftest import EXAMPLE_PATH, TEST_DATA_DIRECTORY
from cpbatch.reporting.figure_spec import Axis, FigureSpec, Subplot
from cpbatch.reporting.svg_renderer import render_svg_figure

SCRIPT_ID, FORMULA_ID = "<script>alert(1)</script>", "$x_1$"
MARKUP_AXIS = "</text><img src=x onerror=alert(2)> & F1 (<b>)"
LONG_NAMES = {f"sim2{n}": f"second_visit_of_participant_{n}_in_the_quiet_booth" for n in range(5)}


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("Install chromium to run the browser tests.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    trials = pl.read_parquet(EXAMPLE_PATH).filter(pl.col("listener") < "sim25")
    listener_ids = pl.col("listener").replace({"sim02": SCRIPT_ID, "sim03": FORMULA_ID, **LONG_NAMES})
    cpbatch.run(trials.with_columns(listener_ids), output=directory, axis=MARKUP_AXIS)
    return directory


@pytest.fixture
def page(browser, result_directory):
    """The loaded report. Teardown asserts that no console message, error, dialog or external request occurred."""
    page, errors, url = browser.new_page(), [], (result_directory / "report.html").as_uri()
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: (
            request.url.startswith((result_directory.as_uri(), "data:", "blob:")) or errors.append(request.url)
        ),
    )
    page.goto(url)
    yield page
    page.close()
    assert not errors


def get_visible_ids(page):
    return page.locator(".entry:visible td:first-child").all_inner_texts()


def test_page_renders_all_figures_without_horizontal_overflow(page, result_directory):
    refitted_count = cpbatch.load(result_directory).peaks.filter(pl.col("peaks").is_null())["listener"].n_unique()
    assert page.locator("figure").count() == 4 + 24
    assert page.locator(".detail .panels svg:visible").count() == 24 * 5 + refitted_count
    for media, width in (("screen", 1024), ("print", 680)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_listener_ids_and_axis_label_are_escaped(page):
    assert {SCRIPT_ID, FORMULA_ID} < set(get_visible_ids(page))
    assert page.locator("script").count() == 1
    assert page.locator("img").count() == 0
    assert MARKUP_AXIS in page.locator("figure text").all_text_contents()
    assert " <b> (95% CI" in page.inner_text("#finding")


def test_search_filters_listeners_by_id(page):
    page.fill("#search", "SIM1")
    assert get_visible_ids(page) == [f"sim1{n}" for n in range(10)]
    assert "10 of the 24" in page.inner_text("#count")
    page.fill("#search", "$x_")
    assert get_visible_ids(page) == [FORMULA_ID]


def test_flag_filter_selects_poor_fits_and_estimates_at_limits(page, result_directory):
    result = cpbatch.load(result_directory)
    poor_fit_ids = set(result.listeners.filter(pl.col("p_fit") <= 0.05)["listener"])
    at_limit_ids = set(result.peaks.filter("selected").drop_nulls("at_limit")["listener"])
    assert poor_fit_ids - at_limit_ids and at_limit_ids - poor_fit_ids
    page.check("#flagged")
    assert set(get_visible_ids(page)) == poor_fit_ids | at_limit_ids | set(
        result.listeners.filter(pl.col("undecided") > 0)["listener"]
    )


def test_header_click_sorts_listener_table(page, result_directory):
    expected_order = (
        cpbatch.load(result_directory).peaks.filter("selected", peak=1).sort("location")["listener"].to_list()
    )
    heading = page.get_by_role("button", name="location")
    heading.click()
    assert get_visible_ids(page)[: len(expected_order)] == expected_order
    heading.click()
    assert get_visible_ids(page)[: len(expected_order)] == expected_order[::-1]
    page.get_by_role("button", name="listener").click()
    assert get_visible_ids(page)[-3:] == ["sim17", "sim18", "sim19"]


def test_listener_table_sort_is_stable(page, result_directory):
    first_peaks = cpbatch.load(result_directory).peaks.filter("selected", peak=1).select("listener", "location")
    listeners = cpbatch.load(result_directory).listeners.join(first_peaks, on="listener").sort("peaks", "location")
    page.get_by_role("button", name="location").click()
    page.get_by_role("button", name="boundaries").click()
    assert get_visible_ids(page)[-listeners.height :] == listeners["listener"].to_list()


def test_search_matches_row_text(page, result_directory):
    listeners = cpbatch.load(result_directory).listeners
    no_peak_ids, slope_ids = (
        set(listeners.filter(**constraints)["listener"]) for constraints in ({"peaks": 0}, {"shape": "slope"})
    )
    for query, expected in (
        ("no evidence", no_peak_ids),
        ("sloping", slope_ids),
        ("evidence sim1", {name for name in no_peak_ids if name.startswith("sim1")}),
    ):
        page.fill("#search", query)
        assert set(get_visible_ids(page)) == expected != set()


def test_search_filter_is_restored_after_back_navigation(page):
    page.fill("#search", "sim1")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.getElementById('count').textContent.includes('10 of the 24')", timeout=10_000)
    assert page.input_value("#search") == "sim1" and len(get_visible_ids(page)) == 10


@pytest.mark.parametrize("stored_result", [None, "format-1", "format-1-adaptation"])
def test_page_fits_mobile_viewport(page, stored_result, result_directory):
    if stored_result:
        page.goto(
            cpbatch.write_report(
                TEST_DATA_DIRECTORY / stored_result, result_directory / f"{stored_result}.html"
            ).as_uri()
        )
        page.check("#details")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every((box) => box.scrollWidth <= box.clientWidth)")
    font_sizes = page.locator("figure svg:visible").evaluate_all(
        "(images) => images.map((svg) => 8 * svg.getBoundingClientRect().width / svg.viewBox.baseVal.width)"
    )
    assert min(font_sizes) >= 8


@pytest.mark.parametrize("width", [390, 1280])
def test_svg_labels_do_not_overlap_or_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    invalid_labels = page.locator("#cohort svg:visible, tbody:first-of-type svg:visible").evaluate_all(
        """(images) => images.flatMap((svg) => {
          const frame = svg.getBoundingClientRect();
          const texts = [...svg.querySelectorAll("text")]
            .map((text) => [text.textContent, text.getBoundingClientRect()]);
          // A text's bounding box is taller than its glyphs, so allow 3 px of overlap.
          const isOverlapping = (a, b) =>
            Math.min(a.right - b.left, b.right - a.left, a.bottom - b.top, b.bottom - a.top) > 3;
          const isOutside = (box) =>
            box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1;
          return texts.filter(([, box], index) =>
            isOutside(box) || texts.slice(0, index).some(([, other]) => isOverlapping(box, other)));
        }).map(([text]) => text)"""
    )
    assert not invalid_labels
    rows = page.locator("[data-name=boundaries] .panels text").all_text_contents()
    long_names = [row for row in rows if "participant" in row or "booth" in row]
    assert len(set(long_names)) == len(long_names) > 1


def test_long_title_is_wrapped_without_truncation():
    title = "site " + " and ".join(["bilingual speakers in the quiet booth"] * 6)
    figure_spec = FigureSpec([Subplot(Axis("x", (0, 1)), Axis("y", (0, 1)), [], title)], width=3.4, title=title)
    svg_figure = render_svg_figure(figure_spec)
    for image in (svg_figure.title, *svg_figure.subplots):
        assert title in " ".join(ElementTree.fromstring(image.markup).itertext()) and image.width <= 3.4 * 72 + 1


def test_every_figure_has_aria_label(page):
    descriptions = page.locator("figure [role=img]").evaluate_all("(images) => images.map((image) => image.ariaLabel)")
    assert len(descriptions) == page.locator("figure").count() == page.locator(".save").count()
    assert min(len(text.split()) for text in descriptions) >= 8


@pytest.mark.parametrize(("name", "text"), [("heat-map", "Listeners"), ("listener-x_1", f"Listener {FORMULA_ID}")])
def test_downloaded_figure_is_self_contained(page, tmp_path, name, text):
    for file_format in ("SVG", "PNG"):
        with page.expect_download() as download:
            page.locator(f"[data-name='{name}']").get_by_role("button", name=file_format).click()
        assert download.value.suggested_filename == f"{name}.{file_format.lower()}"
        download.value.save_as(tmp_path / download.value.suggested_filename)
    assert {text, "Simulated data"} < set(ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext())
    # The PNG is rasterised from the SVG file alone, without the page's CSS.
    pixels = np.asarray(Image.open(tmp_path / f"{name}.png").convert("RGB"), int)
    assert pixels.shape[1] == 7 * 300
    assert (pixels.max(axis=2) < 40).mean() < 0.05 and (np.ptp(pixels, axis=2) > 50).mean() > 0.005
