"""`explain`: what ran where, and why anything was compiled."""

from hotloop.explaining.report import Report, explain

__all__ = ["Report", "explain"]
