from berth.engines.discovery import find_programs  # noqa: F401
from berth.engines.llamacpp.install import library_env  # noqa: F401
