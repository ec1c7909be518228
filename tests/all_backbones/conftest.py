import pytest

from support import backbones


@pytest.fixture(scope="module", params=backbones.NAMES)
def micro(request):
    return backbones.micro(request.param)


@pytest.fixture(scope="module")
def manifest(micro, manifests):
    return manifests(micro.data)
