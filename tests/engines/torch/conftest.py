import pytest

import headrace as hr
from tests.watched import open_device

torch = pytest.importorskip("torch")


@pytest.fixture(params=["late", "seeded", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return open_device(request.param)


@pytest.fixture
def where(device):
    """PyTorch's name for the device, at full precision, so that routes can be compared closely."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # idle pools would spin
    before = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    yield "cpu" if device.driver.is_host else "cuda:0"
    torch.backends.cudnn.allow_tf32 = before[0]
    torch.set_float32_matmul_precision(before[1])


@pytest.fixture
def open_model(device, where):
    """Opens sessions on the staged routes, even on a CPU device, and closes them after the test."""
    sessions = []

    def open_model(model, example, **keywords):
        sessions.append(hr.Session(model, device, example=example, **{"graphs": True} | keywords))
        return sessions[-1]

    yield open_model
    for session in sessions:
        session.close()
