"""Writes a stream into a live message: the application's own chunks, or the events of a model SDK.

No module here imports an SDK. An event is recognized by the package that defines its class, and read by its attributes.
"""
