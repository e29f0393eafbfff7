from tests.support.systemd import manager

__all__ = ["manager"]
