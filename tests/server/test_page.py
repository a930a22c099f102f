"""The web page, in Chromium, against a real server."""

import contextlib
import json
import re
import shutil

import pytest

from data_folders import sql
from server import PROMPT, QUICK, Server, until

CHROMIUM = shutil.which("chromium")
if CHROMIUM is None:
    pytest.skip("chromium is not on PATH", allow_module_level=True)

from playwright.sync_api import expect, sync_playwright  # noqa: E402

QUIET = ["background-networking", "component-update", "sync", "quic"]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
ENDLESS = {"width": 256, "height": 256, "num_inference_steps": 200}
PLAYING = "() => { const v = document.querySelector('video'); return !v.hidden && !v.error && v.currentTime > 0 }"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # torch's threads spin while they wait, and the browser needs a core
KEY = "sk-page-0123456789"
MARKUP = 'red <img src=x onerror="document.title=1"><b>"seed":12</b></script>' + "w" * 200
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "card.json").write_text(json.dumps({"limits": {"prompt_words": [*PROMPT.split(), MARKUP]}}))
    with Server(folder, "--model-card", folder / "card.json", environment=ONE_THREAD) as server:
        yield server


@pytest.fixture
def server(demo):
    yield demo
    for job in listed(demo):
        demo.http.delete(f"/v1/videos/{job['id']}").raise_for_status()


@pytest.fixture(scope="module")
def keyed_sparse(tmp_path_factory, checkpoint):
    arguments = ["--model", checkpoint("channel-split"), "--api-key", KEY]
    with Server(tmp_path_factory.mktemp("sparse"), *arguments, key=KEY, environment=ONE_THREAD) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page. The test fails on a request to another origin, or on a console error that is not `allowed`."""

    @contextlib.contextmanager
    def checked(server, allowed=None, **options):
        errors, urls = [], []
        with browser.new_context(**options) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.on("request", lambda request: urls.append(request.url))
            page.goto(server.url)
            yield page
        assert [url for url in urls if KEY in url or not url.removeprefix("blob:").startswith(f"{server.url}/")] == []
        assert [error for error in errors if not (allowed and re.search(allowed, error))] == []

    return checked


def listed(server):
    return server.http.get("/v1/videos", params={"limit": 100}).json()["data"]


def field(page, name):
    return page.locator(f"#composer [name={name}]")


def generate(page, prompt=PROMPT, **settings):
    for name, value in {"prompt": prompt, **settings}.items():
        field(page, name).fill(str(value))
    with page.expect_response(lambda response: response.request.method == "POST") as answer:
        page.get_by_role("button", name="Generate").click()
    return answer.value.json()


def await_playing(page):
    """Polled from here, because the page's policy forbids the eval that `wait_for_function` polls with."""
    for _ in range(1500):
        if page.evaluate(PLAYING):
            return
        page.wait_for_timeout(20)
    pytest.fail("the video did not play")


@contextlib.contextmanager
def held_in_decode(page, server):
    """Makes a video of 10 seconds, and freezes the worker once its first frames are out, however fast it is."""
    [worker] = server.workers()
    job_id = generate(page, num_frames=161, num_inference_steps=1)["id"]
    until(lambda: any(path.read_bytes().count(b"moof") > 12 for path in server.data.glob(f"work/{job_id}/*.mp4")))
    worker.suspend()
    try:
        yield job_id
    finally:
        worker.resume()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def overflow(page):
    return page.evaluate("document.documentElement.scrollWidth") - page.viewport_size["width"]


def test_a_prompt_becomes_a_large_video_by_keyboard_and_downloads(server, visit):
    with visit(server) as page:
        expect(page.locator("#health")).to_have_text("Ready")
        expect(field(page, "width")).to_have_value("64")
        expect(field(page, "width")).to_have_accessible_description(re.compile("draws only at 64×64"))
        expect(page.locator("#words-hint")).to_contain_text("only these words: a, red, circle, moving, left")
        expect(field(page, "guidance_scale_2")).to_be_hidden()
        expect(field(page, "expert_budget")).to_be_visible()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.type(PROMPT)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#gallery img")).to_have_js_property("naturalWidth", 64)
        await_playing(page)
        [job] = listed(server)
        assert job["prompt"] == PROMPT
        assert page.locator("video").bounding_box()["height"] > 300
        expect(page.locator("#gallery .seed")).to_have_text(f"Seed {job['request']['seed']}")
        expect(page.locator("#experts")).to_contain_text("spatial")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.path().read_bytes() == server.video(job["id"])


def test_the_video_plays_while_it_is_decoded(server, visit):
    with visit(server) as page:
        with held_in_decode(page, server) as job_id:
            await_playing(page)
            assert server.job(job_id)["stage"] == "decode"
            expect(page.locator("#live")).to_be_visible()
            source = page.locator("video").get_attribute("src")
        expect(page.locator("#download")).to_be_visible()
        expect(page.locator("#live")).to_be_hidden()
        expect(page.locator("video")).to_have_js_property("duration", 161 / 16)
        assert page.locator("video").get_attribute("src") == source


def test_a_queue_longer_than_a_page_shows_progress_and_cancels(server, visit):
    running = server.create(**ENDLESS)
    waiting = [server.create(prompt=prompt, **QUICK) for prompt in ["left circle", *29 * [PROMPT]]]
    with visit(server) as page:
        rows = page.locator("#queue li")
        expect(rows).to_have_count(31)
        expect(rows.first).to_contain_text(re.compile(r"Step \d+ of 200"))
        expect(rows.last).to_contain_text("Number 30 in line")
        page.get_by_role("button", name="Cancel: left circle").press("Enter")
        expect(rows.last).to_contain_text("Number 29 in line")
        expect(page.locator("#queue-title")).to_be_focused()
        for job_id in waiting[2:]:
            server.http.delete(f"/v1/videos/{job_id}")
        expect(rows).to_have_count(2)
        page.locator("#cancel").click()
        expect(page.locator("#curtain")).to_contain_text("Cancelled")
        expect(rows).to_have_count(0)
        assert [server.job(job_id)["error"]["code"] for job_id in (running, waiting[0])] == ["cancelled"] * 2
        assert server.job(waiting[1])["status"] == "completed"


def test_reuse_keeps_the_largest_seed_and_makes_the_same_video(server, visit):
    seed = 2**63 - 1
    first = server.await_end(server.create(seed=seed, guidance_scale=3.5, negative_prompt="blue", fps=8, **QUICK))
    with visit(server) as page:
        expect(page.locator("#gallery .seed")).to_have_text(f"Seed {seed}")
        expect(page.locator("#about")).to_contain_text(str(seed))
        page.locator("#gallery .reuse").click()
        expect(field(page, "prompt")).to_have_value(PROMPT)
        second = generate(page)
        assert second["request"] == first["request"]
        assert server.video(second["id"]) == server.video(first["id"])
        page.get_by_role("button", name="Reset").click()
        expect(field(page, "seed")).to_have_value("")


def test_the_gallery_pages_and_deletes(server, visit):
    older = [server.create(**QUICK) for _ in range(25)]
    for job_id in older:
        server.http.post(f"/v1/videos/{job_id}/cancel")
    newest = server.await_end(server.create(**QUICK))["id"]
    with visit(server, allowed="status of 404") as page:
        tiles = page.locator("#gallery li")
        expect(tiles).to_have_count(24)
        page.get_by_role("button", name="Show older").click()
        expect(tiles).to_have_count(26)
        expect(page.locator("#more")).to_be_hidden()
        assert tiles.evaluate_all("tiles => tiles.map(tile => tile.dataset.id)") == [newest, *reversed(older)]
        for choice, left in (("Keep", 26), ("Delete", 25)):
            page.locator("#delete").click()
            page.get_by_role("dialog").get_by_role("button", name=choice).click()
            expect(tiles).to_have_count(left)
            assert len(listed(server)) == left
        assert server.http.get(f"/v1/videos/{newest}").status_code == 404
        server.http.delete(f"/v1/videos/{older[0]}")
        tiles.last.locator(".open").click()
        expect(tiles).to_have_count(24)


def test_markup_stays_text_and_fits_a_phone(server, visit):
    text = MARKUP
    settings = {"prompt": text, "negative_prompt": text, "truncate_prompt": True, "preset": "fast", "seed": 2**63 - 1}
    server.await_end(server.create(**settings, **QUICK))
    server.create(**settings, **ENDLESS)
    with visit(server, **PHONE) as page:
        page.locator("#gallery .reuse").tap()
        expect(field(page, "prompt")).to_have_value(text)
        expect(field(page, "preset")).to_be_checked()
        for place in ("#caption", "#about dd >> nth=-1", "#queue .prompt", "#gallery .prompt"):
            expect(page.locator(place)).to_have_text(text)
        expect(page.locator("main b, img[src=x]")).to_have_count(0)
        assert page.title() == "Splitreel"
        assert overflow(page) == 0


def test_a_refusal_is_shown_at_its_field(server, visit):
    with visit(server, allowed="status of 400") as page:
        generate(page, num_frames=6)
        expect(page.get_by_role("alert")).to_contain_text("use 5 or 9")
        expect(field(page, "num_frames")).to_be_focused()
        expect(field(page, "num_frames")).to_have_attribute("aria-invalid", "true")
        generate(page, "a cat moving left", **QUICK)
        expect(page.get_by_role("alert")).to_contain_text("does not know 'cat'")
        expect(field(page, "prompt")).to_be_focused()
        generate(page, **QUICK)
        expect(page.get_by_role("alert")).to_have_count(0)
        await_playing(page)


def test_a_second_transformer_a_loading_model_and_a_failure_are_shown(server, visit):
    job = server.await_end(server.create(**QUICK))
    models = server.http.get("/v1/models").json()
    models["data"][0]["abilities"]["two_transformers"] = True
    failed = job | {"status": "failed", "stats": None, "error": {"code": "worker_lost", "message": "<b>no</b> further"}}
    loading = {"error": {"code": "not_ready", "message": "no worker has the model loaded"}}
    with visit(server, allowed="status of 503") as page:
        page.route("**/v1/models", lambda route: route.fulfill(json=models))
        page.route("**/ready", lambda route: route.fulfill(status=503, json=loading))
        page.route(re.compile(r"/v1/videos\?"), lambda route: route.fulfill(json={"data": [failed], "has_more": False}))
        page.reload()
        expect(field(page, "guidance_scale_2")).to_be_editable()
        expect(page.locator("#health")).to_have_text("Loading the model")
        expect(page.locator("#curtain")).to_have_text("Failed<b>no</b> further")
        expect(page.locator("#download")).to_be_hidden()


def test_the_colours_follow_the_system(server, visit):
    with visit(server) as page:
        for scheme, dark in (("light", False), ("dark", True)):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert all((int(part) < 128) == dark for part in re.findall(r"\d+", colour))


def test_the_page_outlasts_a_restart_in_the_middle_of_a_stream(server, visit):
    with visit(server, allowed="net::ERR_|status of 503") as page:
        with held_in_decode(page, server):
            await_playing(page)
            server.process.kill()
        server.kill()
        try:
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
            expect(page.locator("video")).to_be_hidden()
        finally:
            server.start()
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(field(page, "num_frames")).to_have_value("161")
        expect(page.locator("video")).to_have_js_property("duration", 161 / 16)
        await_playing(page)


def test_the_key_is_traded_for_a_cookie_and_kept_nowhere(keyed_sparse, visit):
    with visit(keyed_sparse, allowed="status of 401") as page:
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("does not accept")
        expect(page.locator("main")).to_be_hidden()
        assert page.context.cookies() == []
        sign_in(page, KEY)
        keyed_sparse.await_end(generate(page, **QUICK)["id"])
        [cookie] = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
        assert KEY not in cookie["value"] + page.content() + page.url + page.locator("#key").input_value()
        assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]

        page.reload()
        await_playing(page)
        assert page.locator("video").get_attribute("src").endswith("/content")
        page.context.clear_cookies()
        sign_in(page, KEY)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.locator("#gallery li")).to_have_count(0)
        assert page.context.cookies() == []


def test_a_job_with_a_damaged_row_is_shown_beside_the_others_and_can_be_deleted(server, visit):
    healthy, damaged = server.create(**QUICK), server.create(**QUICK)
    server.await_end(damaged)
    server.await_end(healthy)
    sql(server.data, "UPDATE jobs SET request = '{' WHERE id = ?", damaged)
    with visit(server) as page:
        expect(page.locator("#gallery .prompt")).to_have_text(["A damaged job", PROMPT])
        expect(page.locator("#curtain")).to_contain_text("row in the database is damaged")
        expect(page.get_by_role("button", name="Reuse")).to_have_count(1)  # on the healthy job's tile
        page.locator("#delete").click()
        page.locator("#confirm").get_by_role("button", name="Delete").click()
        expect(page.locator("#gallery .prompt")).to_have_text([PROMPT])
        expect(page.locator("#reuse")).to_be_visible()
    assert [job["id"] for job in listed(server)] == [healthy]


def test_a_sparse_model_shows_its_experts_load(keyed_sparse, visit):
    with visit(keyed_sparse, allowed="status of 401", **PHONE) as page:
        sign_in(page, KEY)
        page.locator("summary").tap()
        job = keyed_sparse.await_end(generate(page, expert_budget=0.5, **QUICK)["id"])
        expect(page.locator("#about")).to_contain_text("Expert budget0.5")
        loads = sorted(job["stats"]["expert_loads"], key=lambda load: load["group"])
        rows = page.locator("#experts tbody tr")
        expect(page.locator("#experts caption")).to_contain_text(["spatial", "temporal"])
        expect(rows).to_have_count(4)
        for row, load in zip(rows.all(), loads, strict=True):
            titles = row.locator("i").evaluate_all("cells => cells.map(cell => cell.title)")
            assert titles == [f"Expert {expert}: {count:,} choices" for expert, count in enumerate(load["tokens"])]
            colours = row.locator("i").evaluate_all("cells => cells.map(c => getComputedStyle(c).backgroundColor)")
            assert (len(set(colours)) > 1) == (len(set(load["tokens"])) > 1)
            lost = 100 * load["dropped"] / (sum(load["tokens"]) + load["dropped"])
            assert float(row.locator("td").nth(2).inner_text().rstrip("%")) == pytest.approx(lost, abs=0.051)
        assert overflow(page) == 0
