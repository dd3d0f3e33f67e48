"""Tests the HTML report in Chromium: view state, keyboard input, layout and review mode."""

import contextlib
import csv
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_tiny_config, write_scenes
from playwright.sync_api import expect, sync_playwright
from video_files import draw_conversation, make_timestamps, write_video

from data_pipelines.datasets.opening import open_dataset
from point_jax.predicting.run import predict
from point_jax.training.run import train

HTML_INJECTION_NAME = "<img src=x onerror=\"document.title='ran'\">&amp;"
SCENE_COUNT = 52

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("chromium"),
        reason="the report was not tested, as Chromium is not installed",
    ),
]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory with a report of synthetic scenes, a crowd, and an empty and a corrupt image."""
    project_directory = tmp_path_factory.mktemp("reported")
    scenes = write_scenes(project_directory, SCENE_COUNT)
    for name in ("crowd", "empty", HTML_INJECTION_NAME):
        (project_directory / f"photos/{name}.jpg").write_bytes(scenes[0].image)
    (project_directory / "photos/broken.jpg").write_text("no image")
    (project_directory / "=1+1;é.jpg").write_bytes(scenes[1].image)
    rows = ["=1+1;é.jpg,5,5,50,90,0,</script><b>"]
    for index, (x, y) in enumerate(itertools.product(range(4, 124, 6), range(4, 180, 18))):
        rows.append(f"photos/crowd.jpg,{x},{y},{3 + index / 40},6,0")
    with (project_directory / "boxes.csv").open("a", encoding="utf-8") as file:
        file.write("\n".join(rows))
    with contextlib.chdir(project_directory):
        predict(["photos", "=1+1;é.jpg"], model="max_scale", boxes="boxes.csv", report="report")
    return project_directory


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, project_directory):
    errors = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((project_directory / "report/index.html").as_uri())
        yield page
    assert not errors


def get_card_names(page):
    return [text.split("\n")[-2] for text in page.locator(".card").all_inner_texts()]


def get_detail_title(page):
    return page.locator("#title").inner_text().split("\n")[0]


def open_image(page, name):
    page.fill("#find", name)
    page.locator(".card").first.click()


def start_review(page):
    page.fill("#find", "photos/1")
    page.click("#review")
    return get_detail_title(page)


def get_saved_ranks(page, name):
    script = "name => labelOf(PHOTOS.find(entry => entry.image === name))?.map(p => p.rank)"
    return page.evaluate(script, name)


def get_bounding_rects(page, selector):
    script = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    return page.locator(selector).evaluate_all(script)


def has_overlap(first_rect, second_rect):
    gaps = (first_rect["left"] - second_rect["right"], second_rect["left"] - first_rect["right"])
    return (
        max(
            *gaps,
            first_rect["top"] - second_rect["bottom"],
            second_rect["top"] - first_rect["bottom"],
        )
        < -0.1
    )


def test_review_exports_labels_that_training_reads(page, project_directory, tmp_path, monkeypatch):
    expected = {}

    def get_ranked_boxes():
        return page.evaluate("current.ranked.map(person => person.box)")

    open_image(page, "=1+1")
    expected[get_detail_title(page)] = get_ranked_boxes()
    page.keyboard.press("r")
    page.keyboard.press("Enter")  # confirms the list's last image, which closes the detail view
    expect(page.locator("#detail")).to_be_hidden()
    page.fill("#find", "")
    page.click("#review")
    for step in range(13):
        name, boxes = get_detail_title(page), get_ranked_boxes()
        if name == "photos/crowd.jpg":
            page.keyboard.press("ArrowRight")
        elif step % 4 == 0:
            page.click('#stage .box[data-rank="2"]')
            expected[name] = boxes[1:2]
        elif step % 4 == 1:
            page.keyboard.press("Enter")
            expected[name] = boxes[:1]
        elif step % 4 == 2:
            page.keyboard.press("n")
            expected[name] = []
        else:
            for rank in (1, 3):
                page.click(f'#rows tr[data-rank="{rank}"]', modifiers=["Shift"])
            page.keyboard.press("Enter")
            expected[name] = [boxes[0], boxes[2]]
        assert get_detail_title(page) != name
    page.keyboard.press("ArrowLeft")
    del expected[get_detail_title(page)]
    page.keyboard.press("c")

    page.reload()
    page.keyboard.press("Escape")
    expect(page.locator("#progress")).to_have_text(f"{len(expected)} reviewed")
    with page.expect_download() as download:
        page.click("#download")
    labels_file = tmp_path / download.value.suggested_filename
    download.value.save_as(labels_file)

    assert labels_file.name == "labels.csv"
    with labels_file.open(encoding="utf-8") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    # An unrelated file of the same name beside the labels.
    shutil.copy(project_directory / "photos/5.jpg", tmp_path / "=1+1;é.jpg")
    monkeypatch.chdir(project_directory)
    dataset = open_dataset(str(labels_file), make_tiny_config().data)
    records = [record for split in dataset.splits.values() for record in split]
    assert {record.name for record in records} == expected.keys()
    for record in records:
        important = sorted(record.boxes[record.is_important].tolist())
        np.testing.assert_allclose(important, sorted(expected[record.name]), atol=0.02)
    settings = {"data.path": str(labels_file), "data.split_seed": 1, "train.steps": 2}
    assert train(make_tiny_config(settings), tmp_path / "run")["images"] > 0
    assert str(project_directory) not in Path("report/data.js").read_text()


def test_review_double_click_does_not_label_next_image(page):
    start_review(page)
    page.dblclick('#rows tr[data-rank="1"]')
    expect(page.locator("#progress")).to_have_text("1 reviewed")
    page.dblclick("#confirm")
    page.click('#rows tr[data-rank="2"]', modifiers=["Shift"])
    page.click("#skip")
    expect(page.locator("#progress")).to_have_text("2 reviewed")


@pytest.mark.parametrize("button", ["#nobody", '#rows tr[data-rank="2"] button'])
def test_review_enter_after_double_click_confirms_top_person(page, button):
    start_review(page)
    page.dblclick(button)
    name = get_detail_title(page)
    page.keyboard.press("Enter")
    assert get_saved_ranks(page, name) == [1]


def test_report_saves_no_labels_outside_review_mode(page):
    page.locator(".card").first.click()
    name = get_detail_title(page)
    page.click('#rows tr[data-rank="2"]')
    page.click('#stage .number[data-rank="1"]')
    for key in ("Enter", "n", "c"):
        page.keyboard.press(key)
    assert (get_detail_title(page), page.evaluate("localStorage.length")) == (name, 0)


@pytest.mark.parametrize("width", [360, 1280])
def test_rank_labels_are_clickable_and_do_not_cover_faces_in_crowd(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    for name in ("photos/1.jpg", "photos/2.jpg", "crowd"):
        open_image(page, name)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        hits = page.locator("#stage .number:visible").evaluate_all(
            """numbers => numbers.map(number => {
                const {x, y, width, height} = number.getBoundingClientRect();
                const hit = document.elementFromPoint(x + width / 2, y + height / 2);
                return [number.textContent, hit.dataset.rank];
            })"""
        )
        assert len(hits) >= 4
        assert all(text == rank for text, rank in hits)
        if name != "crowd":
            page.keyboard.press("Escape")
    numbers, faces = (
        get_bounding_rects(page, f"#stage .{kind}:visible") for kind in ("number", "box")
    )
    assert not any(has_overlap(number, face) for number in numbers[1:] for face in faces)


def test_review_shows_saved_label_and_supports_undo(page):
    name = start_review(page)
    page.click('#stage .number[data-rank="2"]')
    expect(page.locator("#status")).to_contain_text(f"Saved for {name}: number 2.")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("n")
    assert get_saved_ranks(page, name) == []
    page.click("#undo")
    assert (get_detail_title(page), get_saved_ranks(page, name)) == (name, [2])
    page.keyboard.press("u")
    assert get_saved_ranks(page, name) is None
    expect(page.locator("#undo")).to_be_hidden()


def test_review_selects_multiple_people_on_touch_screen(browser, project_directory):
    with browser.new_context(has_touch=True, viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.goto((project_directory / "report/index.html").as_uri())
        name = start_review(page)
        for target in ("#several", 'tr[data-rank="1"]', 'tr[data-rank="3"]', "#confirm"):
            page.tap(target)
        assert get_saved_ranks(page, name) == [1, 3]


def test_review_skips_labeled_images(page):
    first = start_review(page)
    page.click("#skip")
    second = get_detail_title(page)
    page.keyboard.press("Enter")
    third = get_detail_title(page)
    page.keyboard.press("Escape")
    page.click("#review")
    assert get_detail_title(page) == first
    page.keyboard.press("Enter")
    assert get_detail_title(page) == third != second


def test_detail_table_resets_scroll_and_hover_preserves_colors(page):
    page.set_viewport_size({"width": 900, "height": 400})
    page.locator(".card").first.click()
    page.locator("#rows tr").last.scroll_into_view_if_needed()
    assert page.evaluate("rows.scrollTop") > 0
    page.keyboard.press("ArrowRight")
    assert page.evaluate("rows.scrollTop") == 0
    page.hover('#rows tr[data-rank="1"]')
    expect(page.locator("#stage .box.pointed")).to_have_css("border-color", "rgb(255, 45, 149)")
    expect(page.locator("#legend")).to_contain_text("the model's first")


def test_video_report_shows_track_timeline_and_hides_review(page, tmp_path):
    video = write_video(tmp_path / "talk.mp4", draw_conversation, make_timestamps(8))
    rows = [
        f"{frame_number},{track_id},{x},60,40,50,1"
        for frame_number in range(1, 201)
        for track_id, x in ((7, 40), (9, 240))
    ]
    (tmp_path / "gt.txt").write_text("\n".join(rows))
    predict([str(video)], model="max_scale", boxes=f"{tmp_path}/gt.txt", report=f"{tmp_path}/r")
    page.goto((tmp_path / "r/index.html").as_uri())
    spans = page.locator(".timeline li").all_text_contents()
    assert re.fullmatch(r"0:00\.0–(0:0[45]\.\d): id 7 \1–0:07\.8: id 9", " ".join(spans))
    expect(page.locator("#review")).to_be_hidden()
    page.locator(".span").last.click()
    expect(page.locator("#title")).to_contain_text("first: id 9")
    expect(page.locator("#stage .number.first")).to_have_text("id 9")
    expect(page.locator("#edit")).to_be_hidden()


def test_report_stores_view_state_in_url(page):
    default_order = get_card_names(page)
    page.select_option("#view", "unsure")
    assert get_card_names(page) != default_order
    page.fill("#find", "photos/")
    page.click("#next")
    second_page = get_card_names(page)
    page.locator(".card").first.click()
    page.reload()
    assert get_detail_title(page) == second_page[0]
    page.go_back()
    expect(page.locator("#detail")).to_be_hidden()
    expect(page.locator("#view")).to_have_value("unsure")
    expect(page.locator("#find")).to_have_value("photos/")
    assert get_card_names(page) == second_page

    page.goto("about:blank")
    page.go_back()
    assert get_card_names(page) == second_page
    for _ in range(3):
        page.go_back()
    expect(page.locator("#view")).to_have_value("all")
    assert get_card_names(page) == default_order


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_keyboard_opens_and_closes_detail_view(page, key):
    page.locator(".card").nth(3).press(key)
    expect(page.locator("#detail")).to_be_visible()
    page.locator("#close").press(key)
    expect(page.locator(".card").nth(3)).to_be_focused()
    expect(page.locator("#detail")).to_be_hidden()
    expect(page.locator("#progress")).to_have_text("0 reviewed")


def test_search_matches_in_every_view_and_escapes_html(page):
    for view in ("all", "unsure", "sure"):
        page.select_option("#view", view)
        for query in ("broken", "empty", "</script><b>", HTML_INJECTION_NAME):
            page.fill("#find", query)
            expect(page.locator("#list > *")).to_have_count(1)
            expect(page.locator("#list")).to_contain_text(query)
    assert page.title() == "Who matters most"


@pytest.mark.parametrize("width", [360, 1280])
def test_detail_view_of_crowd_is_legible(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    open_image(page, "crowd")
    expect(page.locator("#stage .covering").first).to_be_attached()
    rects = get_bounding_rects(page, "#stage .number:visible")
    assert len(rects) > 10
    assert min(rect["height"] for rect in rects) >= 12
    assert not any(itertools.starmap(has_overlap, itertools.combinations(rects, 2)))

    page.locator("#rows tr").last.hover()
    expect(page.locator("#stage .number.pointed")).to_have_text("200")
    expect(page.locator("#stage .number.pointed")).to_be_visible()
    expect(page.locator("#close")).to_be_in_viewport(ratio=1)
    assert len(set(page.locator("td.score").all_inner_texts())) > 150
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_detail_view_locks_background_scrolling(page):
    page.locator(".card").first.click()
    page.mouse.move(3, 3)
    page.mouse.wheel(0, 600)
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") == 0
