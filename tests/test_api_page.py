from docs.make_api import PAGE, page


def test_the_api_page_matches_the_docstrings():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python -m docs.make_api"
