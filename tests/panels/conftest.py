import pytest
from lab import running_chromium, running_lab


@pytest.fixture(scope="module")
def browser():
    with running_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 2400})
    yield page
    page.close()


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect
