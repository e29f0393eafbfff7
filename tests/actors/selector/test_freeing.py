import gc
import weakref

from actors.selector.state import Selector
from messages.config import Config


def test_a_selector_that_has_gone_frees_its_table_without_the_collector():
    """The collector skips old objects, so a cycle would keep every crashed selector's caches."""
    gc.disable()
    try:
        table = weakref.ref(Selector(Config()).table)
        assert table() is None
    finally:
        gc.enable()
