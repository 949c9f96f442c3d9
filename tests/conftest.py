import pytest
import torch

# The problems in the tests are small, and a second thread only slows them.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that reaches the cvxpylayers back end on a platform that has no build of Moreau."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in ("cvxpylayers", "moreau"):
            raise
        pytest.skip(f"{error.name} is not installed")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn. The default device is `meta` meanwhile, so a tensor made without a device fails."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with torch.device("meta"):
        yield torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")
