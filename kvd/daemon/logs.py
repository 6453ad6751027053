"""Logs: readable on a terminal, JSON elsewhere. Either way, callers' text comes out escaped."""

import logging
import sys
import traceback
from typing import TextIO

import structlog
from structlog.typing import ExcInfo, Processor


def configure_logging(level: str) -> None:
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
    ]
    if sys.stderr.isatty():
        processors.append(structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=_traceback))
    else:
        processors += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()])


class _Libraries(logging.Handler):
    """Gives the messages of asyncio and OpenTelemetry the same form as the daemon's own."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(
            record.levelno, record.name, text=record.getMessage(), exc_info=record.exc_info
        )


def _traceback(out: TextIO, exc_info: ExcInfo) -> None:
    """structlog's own shows local variables, among them tickets and keys."""
    for line in "".join(traceback.format_exception(*exc_info)).splitlines():
        out.write(f"\n    {line if line.isprintable() else repr(line)}")
