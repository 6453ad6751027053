"""Logs: readable on a terminal, JSON elsewhere. Either way, callers' text comes out escaped."""

import logging
import sys

import structlog


def configure_logging(level: str) -> None:
    renderers: list[structlog.typing.Processor] = [
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    if sys.stderr.isatty():
        # The default traceback shows local variables, among them tickets and keys.
        plain = structlog.dev.plain_traceback
        renderers = [structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=plain)]
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
