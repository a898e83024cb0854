"""The HTML report of tests on ranks."""

from hyper_parallel._lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {".trace": "TestTrace TracedCall", ".directory": "start_report save_trace finish_report"},
)
