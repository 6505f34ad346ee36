"""User actions on the app's page, and control over its network requests."""

from playwright.sync_api import expect

from helpers.app import CAPTION, IMAGE_PATH

PHRASES = ["A cup", "a spoon", "a saucer"]
"""The phrases of `CAPTION`."""


def upload_file(page, content, name="a.jpg"):
    page.locator("#photo input").set_input_files({"name": name, "mimeType": "image/jpeg", "buffer": content})


def submit_text(page, text):
    page.locator("#text").fill(text)
    page.locator("#text").press("Control+Enter")


def ground_text(page, text=CAPTION, model="LSPN"):
    """Upload `IMAGE_PATH`, submit `text`, and wait for the result and its figure."""
    upload_file(page, IMAGE_PATH.read_bytes())
    page.locator("#model").get_by_label(model).check()
    submit_text(page, text)
    wait_until_idle(page)


def wait_until_idle(page):
    # Unlike `expect`, whose polling interval grows to a second, this returns in the next frame.
    page.wait_for_function(
        """() => document.querySelector("#outputs").ariaBusy === "false"
            && document.querySelector(".gv-figure")?.checkVisibility()"""
    )


def edit_brackets(page, text, submit=True):
    if not page.locator("#draft").is_visible():
        page.get_by_text("Correct the phrases").click()
    page.locator("#draft").fill(text)
    if submit:
        page.get_by_role("button", name="Use these phrases").click()


def open_tab(page, name, expected_heading):
    page.get_by_role("tab", name=name).click()
    expect(page.locator(".gv-figure h2")).to_contain_text(expected_heading)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def get_screen_point(page, point):
    """Convert (x, y) in fractions of the image to viewport pixels."""
    bounds = page.locator(".g-picture").bounding_box()
    return bounds["x"] + point[0] * bounds["width"], bounds["y"] + point[1] * bounds["height"]


def drag_mouse(page, start, end):
    page.locator(".g-picture").scroll_into_view_if_needed()
    page.mouse.move(*get_screen_point(page, start))
    page.mouse.down()
    page.mouse.move(*get_screen_point(page, end), steps=3)
    page.mouse.up()


def drag_touch(page, start, end):
    """The touch pauses before it ends, so that it starts no inertial scroll."""
    session = page.context.new_cdp_session(page)
    (x1, y1), (x2, y2) = get_screen_point(page, start), get_screen_point(page, end)
    for fraction in (0, 0.3, 0.6, 1):
        point = {"x": x1 + fraction * (x2 - x1), "y": y1 + fraction * (y2 - y1)}
        event_type = "touchMove" if fraction else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
    page.wait_for_timeout(200)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def download_file(page, button_name):
    with page.expect_download(timeout=120_000) as download:
        click_button(page, button_name)
    return download.value.path().read_bytes()


def throttle_network(page, latency_ms=0, upload_bytes_per_second=-1):
    """Return a function that removes the throttling."""
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")

    def set_conditions(latency=0, throughput=-1):
        conditions = {"latency": latency, "uploadThroughput": throughput, "downloadThroughput": -1}
        session.send("Network.emulateNetworkConditions", {"offline": False, **conditions})

    set_conditions(latency_ms, upload_bytes_per_second)
    return set_conditions


def record_messages(page):
    """Return a list to which each message that the page enqueues is appended."""
    messages = []

    def record_request(request):
        if "queue/join" in request.url:
            messages.append(request.post_data_json["data"][0])

    page.on("request", record_request)
    return messages


def block_requests(page, text):
    """Block the requests whose body contains `text`. Return a function that waits for one, and resumes."""
    blocked_routes, is_blocking = [], True

    def handle_route(route):
        if is_blocking and text in route.request.post_data:
            blocked_routes.append(route)
        else:
            route.continue_()

    def resume_requests():
        nonlocal is_blocking
        while not blocked_routes:
            page.wait_for_timeout(50)
        is_blocking = False
        for route in blocked_routes:
            route.continue_()

    page.route("**/queue/join*", handle_route)
    return resume_requests
