import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _threads():
    """So that kernels have to share out their work."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
