"""When and where code runs. Operations say what to run, and hand it to `staged`."""

from ndsparse._run.staging import staged

__all__ = ["staged"]
