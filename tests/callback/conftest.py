import pytest


def pytest_itemcollected(item):
    # A warning of ours that a test does not expect is a false alarm for users. Lightning's advice is noise here.
    item.add_marker(pytest.mark.filterwarnings("ignore", "error::conformal_torch.ConformalWarning"), append=False)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
