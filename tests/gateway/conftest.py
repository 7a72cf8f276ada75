from tests.gateway.setting import site  # noqa: F401
from tests.world import worlds  # noqa: F401
