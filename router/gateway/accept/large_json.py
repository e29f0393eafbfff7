"""The name by which the admin API reads large JSON."""

from router.apis.large_json import LargeJson

__all__ = ["LargeJson"]
