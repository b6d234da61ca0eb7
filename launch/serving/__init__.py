"""Serves a finished output of `ugnn infer` over HTTP."""
