"""A page of the dashboard in real Chromium, which must keep its console clean."""

from contextlib import closing, contextmanager

from playwright.sync_api import expect

from tests.support.browser import chromium


def settle(page):
    expect(page.locator("h1")).to_have_count(1)
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


@contextmanager
def visiting(client, **options):
    """Gives a function that opens a path of `client`'s server, and returns the page once it has loaded."""
    with chromium() as browser, closing(browser.new_page(**options)) as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))

        def visit(path, width=1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(f"{client.base_url}{path}")
            settle(page)
            return page

        yield visit
        assert complaints == []
